"""Turns an operator or a script with ranges of sizes into its tasks, and its library's source."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx

from tunefleet.compiler import signatures, workloads
from tunefleet.core import ranged_functions
from tunefleet.core.model_plan import Plan
from tunefleet.core.model_program import Function
from tunefleet.core.ranged_functions import Probe, RangedFunction
from tunefleet.core.ranges import FEW_ROWS, SizeRange
from tunefleet.errors import BadInput
from tunefleet.protocol.steps import Parsed, ParsedFunction, ParsedModel, ParseRequest
from tunefleet.ranged.reading import read_program
from tunefleet.search.analysis.blocks import Unrecognised

_ODD_PROBES = 2


def parse_ranged(request: ParseRequest) -> Parsed:
    name, function = _only_function(request)
    names, label = signatures.symbolic_dims(function), request.label
    ranges = {key: span for key, span in request.workload.ranges.items() if key in names}
    if not ranges:
        return workloads.parse_workload(request)
    _refuse_what_needs_one_size(request)

    def at(sizes: Mapping[str, int]) -> ParsedFunction:
        dims = request.workload.dims | {key: [size] for key, size in sizes.items()}
        workload = request.workload.model_copy(update={"dims": dims})
        found, *others = workloads.parse_workload(replace(request, workload=workload)).functions
        if others:
            raise BadInput(
                f"{label}: beside a range, give each other dimension one size or a range"
            )
        return found

    twins = {key: replace(at(sizes), kernel=key) for key, sizes in _twins(ranges).items()}
    usual = twins[ranged_functions.USUAL_TWIN]
    function, variables = _with_sizes_last(function, usual.dims, ranges, label)
    spans = tuple(ranges[str(variable.name)] for variable in variables)
    stored = RangedFunction(
        function=Function(
            module_json=tvm.ir.save_json(workloads.entry_module(function)),
            ranges=spans,
            tasks={key: tuple(f.dims[str(v.name)] for v in variables) for key, f in twins.items()},
        ),
        size_names=tuple(str(variable.name) for variable in variables),
        probes=tuple(_probe(at(sizes), ranges) for sizes in _sizes_to_check(ranges)),
    )
    warnings = []
    try:
        read_program(function, variables, spans)
    except Unrecognised:
        warnings.append(
            f"{name} is not a row of plain loop nests, each with one block, so its library for the "
            "range is compiled as it is written; list some sizes instead to have them tuned"
        )
    plan = Plan(
        sites=(),
        layout_changes={},
        other_calls=dict.fromkeys(twins, 1),
        guessed_s=dict.fromkeys(twins, 0),
    )
    arguments, text = [*usual.signature.arguments], stored.model_dump_json().encode()
    model = ParsedModel(text, plan, arguments, b"none", usual.dims | ranges, warnings)
    return Parsed([*twins.values()], [], model)


def _only_function(request: ParseRequest) -> tuple[str, tirx.PrimFunc]:
    found, _ = workloads.functions_of(request.workload, request.label)
    ranged = [
        each
        for each in found
        if request.workload.ranges.keys() & {*signatures.symbolic_dims(each[1])}
    ]
    if ranged and len(found) > 1:
        raise BadInput(
            f"{request.label}: a range needs a workload of one function, and this one gives "
            f"{len(found)}; submit each in a job of its own"
        )
    return found[0][:2]


def _refuse_what_needs_one_size(request: ParseRequest) -> None:
    for field in ("inputs", "constants", "traces"):
        if getattr(request.workload, field):
            raise BadInput(f"{request.label}: '{field}' does not go with a range; list the sizes")


def _twins(ranges: Mapping[str, SizeRange]) -> dict[str, dict[str, int]]:
    usual = {name: span.usual for name, span in ranges.items()}
    few = {name: s.least for name, s in ranges.items() if s.least < FEW_ROWS <= s.usual}
    twins = {ranged_functions.USUAL_TWIN: usual}
    return twins | ({ranged_functions.LEAST_TWIN: usual | few} if few else {})


def _sizes_to_check(ranges: Mapping[str, SizeRange]) -> Iterator[dict[str, int]]:
    rng, seen = random.Random(0), []
    ends = ({name: getattr(s, end) for name, s in ranges.items()} for end in ("least", "max"))
    odd = (
        {name: span.odd_size(rng, share) for name, span in ranges.items()}
        for share in range(1, _ODD_PROBES + 1)
    )
    for sizes in (*_twins(ranges).values(), *ends, *odd):
        if sizes not in seen:
            seen.append(sizes)
            yield sizes


def _probe(found: ParsedFunction, ranges: Mapping[str, SizeRange]) -> Probe:
    return Probe(
        sizes={name: found.dims[name] for name in ranges},
        module_json=found.module_json,
        signature=found.signature,
        conditions=found.conditions(None, False),
    )


def _with_sizes_last(
    function: tirx.PrimFunc, values: Mapping[str, int], ranges: Mapping[str, SizeRange], label: str
) -> tuple[tirx.PrimFunc, list[Any]]:
    """Its other sizes are bound. Variables of one name become one."""
    buffers = [p for p in function.params if tirx.is_buffer_var(p)]
    lengths = {str(n.name): n for p in buffers for n in p.shape if isinstance(n, tirx.Var)}
    for name in sorted(ranges.keys() - lengths.keys()):
        raise BadInput(f"{label}: '{name}' has a range, but is the length of no parameter's axis")
    kept, variables = {name: lengths[name] for name in ranges}, signatures.size_variables(function)
    whole = tirx.PrimFunc([*buffers, *variables], function.body, function.ret_type, function.attrs)
    bound = {
        v: kept[name].astype(v.ty.dtype) if name in kept else tirx.IntImm(v.ty.dtype, values[name])
        for v in variables
        if not v.same_as(kept.get(name := str(v.name)))
    }
    function = whole.specialize(bound) if bound else whole
    return function, list(function.params)[len(buffers) :]
