"""The models. None is kept in the repository."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.models import public, quantising
from tunefleet.core.tensors import Array

Feed = dict[str, Array]

_IN_THE_ONNX_WHEEL = Path(onnx.__file__).with_name("backend") / "test" / "data" / "light"
_CLASSIFIER_DAMPING = 64
_SIZES_DRAWN = 4
_CALIBRATIONS = 4
_PROMPT = "1 4093 198 1780 314 253 3575 282 4649 47 10408 549 563 357 30 2 198 1 520 9531 198"


@dataclass(frozen=True)
class Case:
    fetch: Callable[[Path], Path]
    feeds: Callable[[np.random.Generator], list[Feed]]
    """Those that it is timed on, one after another. Its job sees none of them."""
    flags: Sequence[str] = ()
    decodes: bool = False
    floats: Callable[[Path], Path] | None = None
    """Fetches the model that a quantised one was made from."""


def tokens(rng: np.random.Generator, length: int) -> Feed:
    ids = rng.integers(0, 30_000, (1, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def _texts(rng: np.random.Generator) -> list[Feed]:
    return [tokens(rng, length) for length in rng.integers(1, 513, _SIZES_DRAWN)]


def _image(name: str, rng: np.random.Generator, sides: Sequence[int] = (224, 224)) -> list[Feed]:
    return [{name: rng.normal(size=(1, 3, *sides)).astype("float32")}]


def _spectrogram(rng: np.random.Generator) -> list[Feed]:
    return [{"input_features": rng.uniform(-1, 1, (1, 80, 3000)).astype("float32")}]


def _pages(rng: np.random.Generator) -> list[Feed]:
    """Bars on white, so that it finds some text. Its sides must be multiples of 32."""
    pages = []
    for sides in 32 * rng.integers(2, 31, (_SIZES_DRAWN, 2)):
        strokes = (np.arange(sides[0])[:, None] % 40 < 14) & (rng.random(sides[1]) < 0.4)
        pages.append({"x": np.tile(1 - 2 * strokes.astype("float32"), (1, 3, 1, 1))})
    return pages


def _phonemes(rng: np.random.Generator) -> list[Feed]:
    """Without noise, so that both sides make the same sound."""
    scales = np.array([0, 1, 0], "float32")
    return [
        {"input": rng.integers(1, 120, (1, n)), "input_lengths": np.array([n]), "scales": scales}
        for n in rng.integers(1, 200, 2)
    ]


def _minilm(file: str) -> Callable[[Path], Path]:
    return partial(public.from_the_hub, "Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")


def _smollm2(precision: str) -> Case:
    lengths = {"": "1..128", "past_": "0..255", "total_": "1..256"}
    flags = [f"--dim={kind}sequence_length={span}" for kind, span in lengths.items()]
    flags += ["--dim=batch_size=1", "--dim=kv_cache_dim=64"]
    prompt = np.array([_PROMPT.split()], "int64")
    return Case(partial(public.smollm2, precision), lambda _: [{"greedy": prompt}], flags, True)


def _static(case: Case) -> Case:
    def fetch(folder: Path) -> Path:
        rng = np.random.default_rng(0)
        samples = (case.feeds(rng)[0] for _ in range(_CALIBRATIONS))
        return quantising.static(floats(folder), samples)

    return replace(case, fetch=fetch, floats=(floats := cache(case.fetch)))


def _dynamic(case: Case) -> Case:
    floats = cache(case.fetch)
    return replace(case, fetch=lambda folder: quantising.dynamic(floats(folder)), floats=floats)


_LENGTHS = "--dim=batch_size=1", "--dim=sequence_length=1..512"
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PUBLIC = {
    "minilm": Case(_minilm("model"), lambda rng: [tokens(rng, 128)], ["--shape=input_ids=1x128"]),
    "minilm_ranged": Case(_minilm("model"), _texts, _LENGTHS),
    "minilm_int8": Case(_minilm("model_quantized"), _texts, _LENGTHS, floats=_minilm("model")),
    "dinov2": Case(public.dinov2, partial(_image, "pixel_values")),
    "whisper": Case(public.whisper_encoder, _spectrogram),
    "resnet50_int8": _static(Case(public.resnet50, partial(_image, "pixel_values"))),
    "text_detector": Case(public.text_detector, _pages, ["--shape=x=1x3x32..960x32..960"]),
    "piper": Case(
        partial(public.from_the_hub, *_VOICE),
        _phonemes,
        ["--dim=batch_size=1", "--dim=phonemes=1..256"],
    ),
    "smollm2": _smollm2("fp32"),
    "smollm2_int4": _smollm2("int4"),
}
TARGETED = ("squeezenet", "resnet50", *_PUBLIC)
_IN_BFLOAT16 = ("squeezenet", "resnet50", "minilm", "dinov2", "whisper", "text_detector")
_QUANTISERS = {
    "squeezenet": _static,
    "text_detector": _static,
    "dinov2": _dynamic,
    "whisper": _dynamic,
}
AGAINST_PEERS = {
    "model": (*_IN_BFLOAT16, "piper"),
    "bf16": _IN_BFLOAT16,
    "int8": ("resnet50_int8", "minilm_int8", *(f"{name}_int8" for name in _QUANTISERS)),
}
"""By precision. OpenVINO cannot run Piper in bfloat16."""


def case_for(name: str) -> Case:
    """Any other name is a network of the onnx wheel, such as `shufflenet` or `densenet121`.
    With `_int8` after its name, it is quantised."""
    if name in _PUBLIC:
        return _PUBLIC[name]
    if (stem := name.removesuffix("_int8")) != name:
        return _QUANTISERS.get(stem, _static)(case_for(stem))
    graph = onnx.load(_IN_THE_ONNX_WHEEL / f"light_{name}.onnx").graph
    return Case(partial(_from_the_onnx_wheel, name), partial(_image, _input_of(graph)))


def _input_of(graph: onnx.GraphProto) -> str:
    stored = {tensor.name for tensor in graph.initializer}
    return str(next(value.name for value in graph.input if value.name not in stored))


def _from_the_onnx_wheel(name: str, folder: Path) -> Path:
    model = onnx.load(_IN_THE_ONNX_WHEEL / f"light_{name}.onnx")
    randomise(model)
    onnx.save(model, path := folder / f"{name}.onnx")
    return path


def randomise(model: onnx.ModelProto) -> None:
    """The wheel fills the weights with one number, which would hide most mistakes."""
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {name: array.shape for name, array in stored.items() if array.dtype == np.float32}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shapes[node.output[0]] = tuple(stored[node.input[0]])
        graph.node.remove(node)
    users = {name: (node.op_type, n) for node in graph.node for n, name in enumerate(node.input)}
    for name, shape in shapes.items():
        if users.get(name) in (("BatchNormalization", 1), ("BatchNormalization", 4)):
            values = rng.uniform(0.5, 1, shape)
        else:
            # Scaled so that activations neither die out nor saturate the final softmax.
            spread = math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 0.1
            values = rng.normal(0, spread / (_CLASSIFIER_DAMPING if len(shape) == 2 else 1), shape)
        stored[name] = values.astype("float32")
    del graph.initializer[:]
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in stored.items())
    # onnxruntime would not fold or pack a weight that is an input too.
    inputs = [value for value in graph.input if value.name not in stored]
    del graph.input[:]
    graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
