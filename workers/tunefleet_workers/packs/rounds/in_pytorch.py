"""The catalog's operators in PyTorch, at its best settings: ... cpu|cuda CALLS

It runs in the host's own Python, so it imports nothing of tunefleet's.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

_SAMPLE_S, _SAMPLES = 0.002, 21
_LONGEST_S = 0.5


def kernel_for(name: str, p: dict[str, Any], new: Callable[..., Any]) -> Callable[[], Any]:
    """`new` makes a tensor of a shape."""
    if name in ("matmul", "batch_matmul"):
        batch = [p["b"]] if "b" in p else []
        right = (
            new(*batch, p["n"], p["k"]).mT if p.get("transpose_b") else new(*batch, p["k"], p["n"])
        )
        product = torch._int_mm if right.dtype == torch.int8 else torch.matmul
        return partial(product, new(*batch, p["m"], p["k"]), right)
    if name == "softmax":
        return partial(torch.softmax, new(p["m"], p["n"]), -1)
    if name.endswith("_norm"):
        weights = [new(p["n"]) for _ in range(2 if name == "layer_norm" else 1)]
        return partial(
            getattr(functional, name), new(p["m"], p["n"]), [p["n"]], *weights, eps=p["eps"]
        )
    if name == "embedding":
        table = new(p["vocab"], p["dim"])
        ids = torch.randint(p["vocab"], [p["n"]], dtype=torch.int32, device=table.device)
        return partial(functional.embedding, ids, table)
    if name == "dense":
        bias = new(p["n"]) if p["bias"] else None
        layer = partial(functional.linear, new(p["m"], p["k"]), new(p["n"], p["k"]), bias)
    else:
        layer = _convolution(p, new)
    return (lambda: layer().relu_()) if p["relu"] else layer


def _convolution(p: dict[str, Any], new: Callable[..., Any]) -> "partial[Any]":
    inputs, outputs, groups = (p["c" if "c" in p else name] for name in ("ci", "co", "groups"))
    layout = torch.channels_last if p["layout"] == "NHWC" else torch.contiguous_format
    shapes = (p["n"], inputs, p["h"], p["w"]), (outputs, inputs // groups, p["kh"], p["kw"])
    tensors = [new(*shape).contiguous(memory_format=layout) for shape in shapes]
    window = p["stride"], p["padding"], p["dilation"], groups
    return partial(functional.conv2d, *tensors, new(outputs) if p["bias"] else None, *window)


def use_best_settings() -> None:
    """Like our kernels, it must keep float32's precision, and sum 16-bit floats in float32."""
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)


def _new(kind: str, dtype: str, *shape: int) -> Any:
    values = 2 * torch.rand(shape, device=kind) - 1
    return (values if "float" in dtype else 8 * values).to(getattr(torch, dtype))


def _median_time(run: Callable[[], Any], kind: str) -> float:
    def mean_time(work: Callable[[], Any], count: int) -> float:
        getattr(torch, kind).synchronize()
        started = time.perf_counter()
        for _ in range(count):
            work()
        getattr(torch, kind).synchronize()
        return (time.perf_counter() - started) / count

    mean_time(run, 2)
    count = max(1, round(_SAMPLE_S / (each_s := mean_time(run, 2))))
    rounds = max(3, min(_SAMPLES, round(_LONGEST_S / (count * each_s))))
    if kind == "cpu":
        return statistics.median(mean_time(run, count) for _ in range(rounds))
    # In a graph, so that the GPU never waits for Python.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(count):
            run()
    start, end, samples = torch.cuda.Event(True), torch.cuda.Event(True), []
    for _ in range(rounds):
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / count)
    return float(statistics.median(samples))


def main(kind: str, calls: str) -> None:
    use_best_settings()
    refusal = None
    for position, call in enumerate(json.loads(calls)):
        try:
            if call is not None:
                run = kernel_for(call["name"], call["params"], partial(_new, kind, call["dtype"]))
                print("time", position, _median_time(run, kind), flush=True)
        except (RuntimeError, AssertionError, AttributeError) as error:
            refusal = f"{call['name']} in {call['dtype']}: {str(error).splitlines()[0]}"
    sys.exit(refusal)


if __name__ == "__main__":
    main(*sys.argv[1:])
