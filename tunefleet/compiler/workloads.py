"""Turns a job's workload into the functions to tune."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunefleet import catalog, tensors
from tunefleet.compiler import scripts, signatures, traces
from tunefleet.compiler.ir import block_names, find_all
from tunefleet.compiler.operators import build_operator
from tunefleet.errors import BadInput, suggest
from tunefleet.kernel import Signature, content_key
from tunefleet.limits import MAX_TASKS
from tunefleet.spec import WorkloadSpec
from tunefleet.steps import Match, MatchRequest, Parsed, ParsedFunction, ParseRequest


def parse_workload(request: ParseRequest) -> Parsed:
    workload = request.workload
    samples = tensors.read_samples(request.samples, request.label) if request.samples else {}
    parsed, may_guard = [], workload.op is None
    for name, function, calls in _functions(workload, request.label):
        label = request.label if name == request.label else f"{request.label}, function '{name}'"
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
                )
            )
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
    return Parsed(parsed, list(samples))


def parse_function(name: str, function: tirx.PrimFunc, label: str) -> ParsedFunction:
    module = _entry_module(function)
    signature = signatures.read_signature(module, label)
    return ParsedFunction(
        name=name,
        dims={},
        module_json=tvm.ir.save_json(module),
        structural_hash=f"{tvm_ffi.structural_hash(module) % 2**64:016x}",
        family=_family(module, signature),
        tvm_version=tvm.__version__,
        signature=signature,
    )


def match_workload(request: MatchRequest) -> Match:
    """Equal hashes do not prove equal functions, and equal functions may differ in names."""
    module = tvm.ir.load_json(request.module_json)
    for workload_id, stored_json in request.stored.items():
        stored = tvm.ir.load_json(stored_json)
        if not tvm_ffi.structural_equal(module, stored):
            continue
        if module.script() == stored.script() or not block_names(stored):
            return Match(workload_id, request.traces)
        return Match(workload_id, [traces.rename_blocks(t, module, stored) for t in request.traces])
    return Match(None, request.traces)


def _functions(workload: WorkloadSpec, label: str) -> scripts.Functions:
    if workload.op is not None:
        call = catalog.resolve(workload.op, workload.params, workload.dtype)
        return [(call.name, build_operator(call), 1)]
    if workload.tvmscript is not None:
        return scripts.read_script(workload.tvmscript, label)
    return scripts.read_ir_json(workload.ir_json or "", label)


def _bindings(
    function: tirx.PrimFunc, given: Mapping[str, list[int]], label: str
) -> Iterator[dict[str, int]]:
    names = signatures.symbolic_dims(function)
    if missing := [name for name in names if name not in given]:
        raise BadInput(
            f"{label}: no value for the symbolic dimension "
            f"{', '.join(repr(name) for name in missing)}; "
            f"give {' '.join(f'--dim {name}=128' for name in missing)}, "
            f'or "dims": {{"{missing[0]}": [128]}} in the workload'
        )
    choices = [dict.fromkeys(given[name]) for name in names]
    if (count := math.prod(map(len, choices))) > MAX_TASKS:
        raise BadInput(f"{label}: these dims give {count} tasks, and a job takes {MAX_TASKS}")
    for values in itertools.product(*choices):
        yield dict(zip(names, values, strict=True))


def _constants(signature: Signature, names: list[str], label: str) -> tuple[int, ...]:
    named = {n: a for n, a in enumerate(signature.arguments) if a.name in names}
    for argument in named.values():
        if argument.role != "input":
            raise BadInput(f"{label}: it writes to '{argument.name}'; take that out of constants")
    return tuple(named)


def _family(module: tvm.IRModule, signature: Signature) -> str:
    """The function's outline: its parameters' types and ranks, and which axes its sums run over."""
    blocks = find_all(module["main"].body, s_tir.SBlock)
    kinds = [[int(iterator.iter_type) for iterator in block.iter_vars] for block in blocks]
    reductions = [each for each in kinds if tirx.IterVar.CommReduce in each]
    parameters = [(argument.dtype, len(argument.shape)) for argument in signature.arguments]
    return content_key([parameters, reductions])[:16]


def _entry_module(function: tirx.PrimFunc) -> tvm.IRModule:
    """The form in which stock MetaSchedule stores and looks up a function."""
    return tvm.IRModule(
        {"main": function.with_attrs({"global_symbol": "main", "tirx.noalias": True})}
    )
