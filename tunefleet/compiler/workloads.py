"""Turns a job's workload into the functions to tune."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet.compiler import advice, datatypes, plugin_operators, scripts, signatures, traces
from tunefleet.compiler.extensions import supplied
from tunefleet.compiler.ir import block_names, find_all
from tunefleet.compiler.patches import custom_types
from tunefleet.core import catalog, dtypes, tensors
from tunefleet.core.keys import content_key
from tunefleet.core.limits import MAX_TASKS
from tunefleet.core.ranges import SizeRange
from tunefleet.core.signatures import Signature
from tunefleet.errors import BadInput, suggest
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.steps import Match, MatchRequest, Parsed, ParsedFunction, ParseRequest


def parse_workload(request: ParseRequest) -> Parsed:
    workload = request.workload
    samples = tensors.read_samples(request.samples, request.label) if request.samples else {}
    parsed, may_guard = [], workload.op not in catalog.OPERATORS
    functions, params = functions_of(workload, request.label)
    are_rivals = workload.op is not None and len(functions) > 1
    warnings = []
    for name, function, calls in functions:
        keys = [workload.name, workload.op.lower() if workload.op else name]
        generator, reference = (
            next((key for key in keys if key in known), None)
            for known in (supplied.inputs, supplied.references)
        )
        label = request.label if name == request.label else f"{request.label}, function '{name}'"
        if remedy := advice.on_unreachable_loops(function, name, workload.tvmscript):
            warnings.append(f"{label}: {remedy}")
        for dims in _bindings(function, workload.dims, label):
            found = parse_function(name, signatures.bind_dims(function, dims), label)
            signature = found.signature
            parsed.append(
                replace(
                    found,
                    dims=dims,
                    sample_names=tensors.match_samples(signature, samples, label, may_guard),
                    ranges=tensors.match_ranges(signature, workload.input_ranges, label, may_guard),
                    constants=_constants(signature, workload.constants, label),
                    calls=calls,
                    rivals=content_key(dims) if are_rivals else None,
                    generator=generator,
                    reference=reference,
                    params=params if reference else {},
                )
            )
    if are_rivals:
        _require_one_signature(parsed, request.label)
    parameters = dict.fromkeys(a.name for found in parsed for a in found.signature.arguments)
    for field in ("input_ranges", "constants"):
        for name in getattr(workload, field):
            if name not in parameters:
                raise BadInput(
                    f"{request.label}: {field} names '{name}', which is no parameter "
                    f"({suggest(name, parameters)})"
                )
    if workload.traces and len(parsed) > 1:
        raise BadInput(
            f"{request.label}: 'traces' needs a workload of one function, and this one gives "
            f"{len(parsed)}; submit them as separate workloads"
        )
    return Parsed(parsed, list(samples), warnings=warnings)


def parse_function(name: str, function: tirx.PrimFunc, label: str) -> ParsedFunction:
    module = entry_module(function)
    if dtypes.CUSTOM.search(module_json := custom_types.save_json(module)):
        module = _with_custom_types(module_json, label)
    signature = signatures.read_signature(module, label)
    return ParsedFunction(
        name=name,
        dims={},
        module_json=module_json,
        structural_hash=f"{tvm_ffi.structural_hash(module) % 2**64:016x}",
        family=family_of(module, signature),
        tvm_version=tvm.__version__,
        signature=signature,
    )


def match_workload(request: MatchRequest) -> Match:
    """Equal hashes do not prove equal functions, and equal functions may differ in names."""
    module = tvm.ir.load_json(request.module_json)
    for position, stored_json in enumerate(request.stored):
        stored = tvm.ir.load_json(stored_json)
        if not tvm_ffi.structural_equal(module, stored):
            continue
        if module.script() == stored.script() or not block_names(stored):
            return Match(position, request.traces)
        return Match(position, [traces.rename_blocks(t, module, stored) for t in request.traces])
    return Match(None, request.traces)


def functions_of(workload: WorkloadSpec, label: str) -> tuple[scripts.Functions, dict[str, Any]]:
    """With the operator's parameters, if it is one."""
    if workload.tvmscript is not None:
        return scripts.read_script(workload.tvmscript, label), {}
    if workload.op is None:
        return scripts.read_ir_json(workload.ir_json or "", label), {}
    found, params = plugin_operators.implementations_of(workload)
    names = [workload.op] if len(found) == 1 else [f"{workload.op}_{name}" for name in found]
    return [(name, f, 1) for name, f in zip(names, found.values(), strict=True)], params


def _with_custom_types(module_json: str, label: str) -> tvm.IRModule:
    """With their declared widths. A missing C function is found now, and not by every build."""
    custom_types.require_known(module_json, label)
    module = tvm.ir.load_json(module_json)
    try:
        datatypes.lower(module)
    except ValueError as error:
        raise BadInput(f"{label}: {error}") from None
    return module


def _require_one_signature(implementations: list[ParsedFunction], label: str) -> None:
    def parameters(function: ParsedFunction) -> list[str]:
        return [f"{a.role} {a.dtype}{list(a.shape)}" for a in function.signature.arguments]

    for function in implementations:
        first = next(each for each in implementations if each.rivals == function.rivals)
        if parameters(function) != parameters(first):
            raise BadInput(
                f"{label}: {function.name} takes {parameters(function)}, but {first.name} takes "
                f"{parameters(first)}; give every implementation the same parameters"
            )


def _bindings(
    function: tirx.PrimFunc, given: Mapping[str, list[int] | SizeRange], label: str
) -> Iterator[dict[str, int]]:
    names = signatures.symbolic_dims(function)
    if missing := [name for name in names if name not in given]:
        raise BadInput.about(
            "dims",
            f"{label}: no value for the symbolic dimension "
            f"{', '.join(repr(name) for name in missing)}",
            f"give {' '.join(f'--dim {name}=128' for name in missing)}, "
            f'or "dims": {{"{missing[0]}": [128]}} in the workload',
        )
    choices = [_sizes_of(name, given[name], label) for name in names]
    if (count := math.prod(map(len, choices))) > MAX_TASKS:
        raise BadInput(f"{label}: these dims give {count} tasks, and a job takes {MAX_TASKS}")
    for values in itertools.product(*choices):
        yield dict(zip(names, values, strict=True))


def _sizes_of(name: str, values: list[int] | SizeRange, label: str) -> list[int]:
    assert isinstance(values, list), "`ranged.parsing` takes a function that has a range"
    if 0 in values:
        raise BadInput(f"{label}: with {name}=0 there is nothing to tune; give 1 or more")
    return list(dict.fromkeys(values))


def _constants(signature: Signature, names: list[str], label: str) -> tuple[int, ...]:
    named = {n: a for n, a in enumerate(signature.arguments) if a.name in names}
    for argument in named.values():
        if argument.role != "input":
            raise BadInput(f"{label}: it writes to '{argument.name}'; take that out of constants")
    return tuple(named)


def family_of(module: tvm.IRModule, signature: Signature) -> str:
    """The function's outline: its parameters' types and ranks, and which axes its sums run over."""
    blocks = find_all(module["main"].body, s_tir.SBlock)
    kinds = [[int(iterator.iter_type) for iterator in block.iter_vars] for block in blocks]
    reductions = [each for each in kinds if tirx.IterVar.CommReduce in each]
    parameters = [(argument.dtype, len(argument.shape)) for argument in signature.arguments]
    return content_key([parameters, reductions])[:16]


def entry_module(function: tirx.PrimFunc) -> tvm.IRModule:
    """The form in which stock MetaSchedule stores and looks up a function."""
    return tvm.IRModule(
        {"main": function.with_attrs({"global_symbol": "main", "tirx.noalias": True})}
    )
