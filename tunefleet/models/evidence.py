"""Chooses the inputs on which a model's check proves the most.

An output that is empty, or has one value throughout, is also what many a wrong library would give.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tunefleet.core.tensors import Array
from tunefleet.models.onnx_sessions import cannot_run


@dataclass(frozen=True)
class Sample:
    inputs: dict[str, Array]
    extras: list[Any]
    """The session's outputs after the model's own."""
    flaws: dict[str, str]
    """By output."""
    is_given: bool = False
    """Whether it is one of the user's."""


def most_telling(
    candidates: Iterable[dict[str, Array]],
    graph: onnx.GraphProto,
    session: onnxruntime.InferenceSession,
    label: str,
) -> Sample:
    """The first inputs with the fewest such outputs."""
    stored = {tensor.name for tensor in graph.initializer}
    best: Sample | None = None
    errors = []
    for inputs in candidates:
        try:
            results = session.run(None, inputs)
        except Exception as error:
            errors.append(cannot_run(error, label))
            continue
        flaws = {
            output.name: flaw
            for output, result in zip(graph.output, results, strict=False)
            if output.name not in stored and (flaw := _flaw(result))
        }
        if best is None or len(flaws) < len(best.flaws):
            best = Sample(inputs, results[len(graph.output) :], flaws)
        if not flaws:
            break
    if best is None:
        raise errors[0]
    return best


def warnings_for(samples: Sequence[Sample], label: str) -> list[str]:
    return [
        f"{label}: output '{name}' {flaw} on the check's inputs, so the check proves "
        "nothing about it; give --inputs on which it varies"
        for name, flaw in samples[0].flaws.items()
        if all(name in sample.flaws for sample in samples)
    ]


def _flaw(result: Any) -> str | None:
    """An output may also be a sequence, or an optional value that is absent."""
    parts = result if isinstance(result, list) else [result] * (result is not None)
    values = np.concatenate([np.ravel(part) for part in parts] or [np.empty(0)])
    if not values.size:
        return "is empty"
    numbers = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not numbers.size:
        return "holds no finite number"
    # A single number, such as a score, does tell something, unless it is 0.
    if (numbers == numbers[0]).all() and (values.size > 1 or not numbers[0]):
        return f"is always {numbers[0]}"
    return None
