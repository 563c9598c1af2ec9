"""A decoder in int4: a prompt and a step against onnxruntime, with llama.cpp beside them."""

import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.interleave import speed
from benchmarks.models import zoo
from benchmarks.models.compare import time_in_turns, tune

_HEADER = "| SmolLM2-135M, int4 | ms | onnxruntime, ms | ours over theirs | llama.cpp, ms |"
_PROMPT = 128
_LAYERS, _WIDTH, _INNER, _HEADS, _SHARED_HEADS, _WORDS = 30, 576, 1536, 9, 3, 49152
_LLAMA_RUNS = {"prompt": ("-p", _PROMPT, "-n", 0), "step": ("-p", 0, "-n", 16, "-d", _PROMPT)}


def report(folder: Path, seconds: float) -> Iterator[str]:
    """llama.cpp times itself, straight after the others, if it is on PATH."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model = (case := zoo.case_for("smollm2_int4")).fetch(folder)
    tune(case.flags, model, folder, "out", seconds)
    twin = _twin_in_gguf(folder) if shutil.which("llama-bench") else None
    prompt = np.random.default_rng(1).integers(0, _WORDS, (1, _PROMPT))
    yield from (_HEADER, "| --- " * (_HEADER.count("|") - 1) + "|")
    for part in _LLAMA_RUNS:
        times, _ = time_in_turns(
            {"ours": folder / "out", "theirs": model}, [{part: prompt}], folder
        )
        cells = [f"{statistics.median(each) * 1e3:.2f}" for each in times.values()]
        cells.append(f"{speed(times['theirs'], times['ours']):.2f}")
        cells.append(f"{_llama_s(twin, part) * 1e3:.2f}" if twin else "not installed")
        yield f"| {part} | {' | '.join(cells)} |"


def _twin_in_gguf(folder: Path) -> Path:
    """The same layers in Q4_0. Their values are random, which does not change their time."""
    import gguf

    writer = gguf.GGUFWriter(floats := folder / "floats.gguf", "llama")
    writer.add_block_count(_LAYERS)
    writer.add_context_length(2 * _PROMPT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_INNER)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_SHARED_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(_WORDS)
    writer.add_tokenizer_model("none")
    rows = dict.fromkeys(("attn_k", "attn_v"), _WIDTH * _SHARED_HEADS // _HEADS)
    rows |= {"attn_q": _WIDTH, "attn_output": _WIDTH, "ffn_gate": _INNER, "ffn_up": _INNER}
    layer: dict[str, tuple[int, ...]] = {name: (count, _WIDTH) for name, count in rows.items()}
    layer |= {"ffn_down": (_WIDTH, _INNER), "attn_norm": (_WIDTH,), "ffn_norm": (_WIDTH,)}
    shapes = {f"blk.{n}.{name}": shape for n in range(_LAYERS) for name, shape in layer.items()}
    shapes |= {"token_embd": (_WORDS, _WIDTH), "output_norm": (_WIDTH,)}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.05, shape).astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    command = ["llama-quantize", "--pure", str(floats), str(path := folder / "q4_0.gguf"), "Q4_0"]
    subprocess.run(command, check=True, capture_output=True)
    return path


def _llama_s(model: Path, part: str) -> float:
    """With whichever of its two attentions is faster."""
    threads = len(os.sched_getaffinity(0))
    options = ("-m", model, "-t", threads, "-fa", "0,1", "-r", 11, "-o", "json", *_LLAMA_RUNS[part])
    done = subprocess.run(["llama-bench", *map(str, options)], check=True, capture_output=True)
    runs = json.loads(done.stdout)
    return float(min(statistics.median(r["samples_ns"]) / (r["n_gen"] or 1) for r in runs) / 1e9)
