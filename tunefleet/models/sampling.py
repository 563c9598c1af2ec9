"""Makes the samples that a model is checked on, and tries each in onnxruntime."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx

from tunefleet.core.signatures import Argument
from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput
from tunefleet.models import evidence, onnx_sessions, sizes
from tunefleet.models.inputs import candidate_inputs, resized
from tunefleet.models.preparation import Inputs
from tunefleet.models.sample_sizes import Point, Points
from tunefleet.models.witnesses import Witnesses
from tunefleet.protocol.steps import ModelRequest

_Given = Mapping[str, Array]


def arguments_at(inputs: Inputs, point: Point) -> list[Argument]:
    return [
        Argument(
            name=name,
            shape=tuple(sizes.value_at(size, dict(point)) for size in x.shape),
            dtype=x.dtype,
            role="input",
        )
        for name, x in inputs.tensors.items()
    ]


def tried_samples(
    model: onnx.ModelProto,
    inputs: Inputs,
    points: Points,
    given: Sequence[_Given],
    witnesses: Witnesses,
    request: ModelRequest,
    is_decoder: bool,
) -> list[evidence.Sample]:
    """The first has the usual sizes, if onnxruntime runs those."""
    label, ranges = request.label, request.workload.input_ranges
    wanted = [(points.of_sample(sample, label), sample, True) for sample in given]
    candidates: list[tuple[Iterator[dict[str, Array]], bool]] = []

    def add(point: Point, sample: _Given, is_needed: bool) -> None:
        arguments, number = arguments_at(inputs, point), len(candidates)
        made = candidate_inputs(model.graph, arguments, sample, ranges, label, number, is_decoder)
        candidates.append((made, is_needed))

    for each in wanted:
        add(*each)
    first = given[0] if given else {}
    for point in points.for_the_check():
        if point not in (each[0] for each in wanted):
            add(point, resized(first, arguments_at(inputs, point)), not candidates)
            if point == points.usual:
                candidates.insert(0, candidates.pop())
        elif point == points.usual:
            candidates.insert(0, candidates.pop([each[0] for each in wanted].index(point)))
    if len(candidates) == 1 and not inputs.tensors.keys() <= first.keys():
        add(points.usual, first, False)

    watched = onnx.ModelProto.FromString(model.SerializeToString())
    witnesses.add_to(watched)
    try:
        folder = request.files.model.parent
        session = onnx_sessions.unoptimised(watched.SerializeToString(), folder, packs=False)
    except Exception as error:
        raise onnx_sessions.cannot_run(error, label) from None
    samples = []
    for made, is_needed in candidates:
        # One that the user did not ask for is no reason to refuse the model.
        with suppress(*[BadInput] * (not is_needed)):
            found = evidence.most_telling(made, model.graph, session, label)
            samples.append(replace(found, is_given=is_needed and bool(given)))
    return samples
