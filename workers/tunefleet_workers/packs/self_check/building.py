"""Searches for a suite's kernels and builds them, as the scheduler and a build worker would."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import tvm

from tunefleet.compiler import build, scripts
from tunefleet.compiler.cuda.limits import OverLimit
from tunefleet.compiler.workloads import parse_function, parse_workload
from tunefleet.core.hardware import Hardware
from tunefleet.protocol.operator_strings import read_operator
from tunefleet.protocol.spec import WorkloadSpec
from tunefleet.protocol.steps import ParsedFunction, ParseRequest
from tunefleet.protocol.validation import parse
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose
from tunefleet_workers.build.toolchains import Toolchains
from tunefleet_workers.packs.self_check import misbehaving
from tunefleet_workers.packs.self_check.suite import Case, Suite

OPERATORS = (
    "matmul:m=128,n=128,k=128",
    "conv2d:h=14,w=14,ci=16,co=32,kh=3,kw=3,padding=1",
    "softmax:m=64,n=256",
    "matmul:m=128,n=128,k=128,dtype=float16",
)


def any_cpu() -> Hardware:
    """With no extensions, as the host is unknown."""
    architecture = platform.machine()
    return Hardware(
        model="any",
        architecture=architecture,
        target={"kind": "llvm", "mtriple": f"{architecture}-linux-gnu", "num-cores": 2},
        cores=2,
        vector_bits=128,
        vector_registers=16,
        l1_bytes=32 << 10,
        l2_bytes=512 << 10,
    )


def parse_operators(operators: Sequence[str]) -> dict[str, ParsedFunction]:
    specs = {text: parse(WorkloadSpec, read_operator(text)) for text in operators}
    return {
        text: parse_workload(ParseRequest(spec, text, None)).functions[0]
        for text, spec in specs.items()
    }


def build_suite(
    hardware: Hardware, tools: Toolchains, functions: dict[str, ParsedFunction], count: int
) -> Suite:
    return Suite(
        [_searched(hardware, tools, *named, count) for named in functions.items()],
        _misbehaving(hardware, tools),
    )


def _searched(
    hardware: Hardware, tools: Toolchains, name: str, function: ParsedFunction, count: int
) -> Case:
    case = _case(hardware, tools, name, function)
    request = tools.request(hardware, function.module_json, ())
    proposals = propose(SearchRequest(function.module_json, hardware, 2 * count, seed=0))
    for number, proposal in enumerate(proposals, start=1):
        if len(case.candidates) < count:
            with suppress(OverLimit):
                library = build.build_candidate(replace(request, trace=proposal.trace))
                case.candidates[f"candidate {number}"] = library
    return case


def _misbehaving(hardware: Hardware, tools: Toolchains) -> Case:
    sources = misbehaving.scripts(on_gpu=hardware.gpu is not None)
    functions = {name: scripts.read_script(text, name)[0][1] for name, text in sources.items()}
    case = _case(hardware, tools, "C = A + 1", parse_function("main", functions["right"], "right"))
    for name, function in functions.items():
        module_json = tvm.ir.save_json(tvm.IRModule({"main": function}))
        case.candidates[name] = build.build_candidate(tools.request(hardware, module_json, ()))
    return case


def _case(hardware: Hardware, tools: Toolchains, name: str, function: ParsedFunction) -> Case:
    request = tools.request(hardware, function.module_json, ())
    default, reference = build.build_candidate(request), build.build_reference(request)
    return Case(name, function.signature, default, reference.content, {})
