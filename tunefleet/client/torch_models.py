"""Takes a PyTorch model through PyTorch's own ONNX exporter. It imports torch only for one."""

import sys
from dataclasses import dataclass
from typing import Any

from tunefleet.errors import BadInput

_OPSET = 23
_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Exported:
    model: Any
    """An ONNX `ModelProto`."""
    sample: dict[str, Any]
    ranges: dict[str, dict[str, int]]
    """Of the dynamic dimensions that have an upper bound."""


def is_model(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def export(source: Any, example_inputs: Any) -> Exported:
    """`example_inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments."""
    import torch

    is_module, given = isinstance(source, torch.nn.Module), example_inputs
    if is_module and given is None:
        raise BadInput("a PyTorch module needs `example_inputs`, as in example_inputs=(image,)")
    if given is None:
        arguments, keywords = source.example_inputs
    elif isinstance(given, dict):
        arguments, keywords = (), given
    else:
        arguments, keywords = tuple(given) if isinstance(given, list | tuple) else (given,), {}
    try:
        program = torch.export.export(source, arguments, keywords) if is_module else source
        model = torch.onnx.export(
            program, opset_version=_OPSET, dynamo=True, verbose=False
        ).model_proto
    except ImportError as error:
        raise BadInput(f"PyTorch's ONNX exporter needs {error.name}; pip install it") from None
    except Exception as error:
        raise BadInput(f"PyTorch cannot export the model: {str(error)[:1500]}") from error
    leaves = torch.utils._pytree.tree_leaves((arguments, keywords))
    arrays = [leaf.detach().cpu().numpy() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    names = [value.name for value in model.graph.input]
    named = {
        dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim
    }
    ranges = {
        # PyTorch states a lower bound of 2 where it means that 0 and 1 were not traced.
        str(symbol): {"min": int(span.lower) if span.lower > 2 else 1, "max": int(span.upper)}
        for symbol, span in program.range_constraints.items()
        if str(symbol) in named and span.upper <= _LARGEST_SIZE
    }
    return Exported(
        model, dict(zip(names, arrays, strict=True)) if len(names) == len(arrays) else {}, ranges
    )
