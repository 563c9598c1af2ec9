"""An operator in cuBLAS or cuDNN, through PyTorch: ... DEVICE ARRAYS OPERATOR PARAMS"""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu import serving


def _kernel(operator: str, params: dict[str, Any], tensors: list[Any]) -> Callable[[], Any]:
    if operator == "matmul":
        return lambda: torch.matmul(tensors[0], tensors[1], out=tensors[2])
    if operator == "softmax":
        return lambda: torch.softmax(tensors[0], -1)
    if operator.endswith("_norm"):
        norm, (x, *weights, _) = getattr(torch.nn.functional, operator), tensors
        return lambda: norm(x, x.shape[-1:], *weights, eps=params["eps"])
    if operator != "conv2d" or params["layout"] != "NHWC" or params["bias"] or params["relu"]:
        raise SystemExit("PyTorch is compared on matmul, softmax, norms and a plain NHWC conv2d")
    image = tensors[0].permute(0, 3, 1, 2)
    weights = tensors[1].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    window = {name: params[name] for name in ("stride", "padding", "dilation", "groups")}
    return lambda: torch.nn.functional.conv2d(image, weights, **window).permute(0, 2, 3, 1)


def main(kind: str, arrays_file: str, operator: str, params: str) -> None:
    # Like our kernels, it must keep float32's precision, and sum float16 in float32.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True
    arrays = serving.read_arrays(arrays_file)
    run = _kernel(operator, json.loads(params), [torch.tensor(x, device=kind) for x in arrays])
    wait = getattr(torch, kind).synchronize
    serving.serve(run, wait, lambda: run().cpu().numpy(), arrays[-1])


if __name__ == "__main__":
    main(*sys.argv[1:])
