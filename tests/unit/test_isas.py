"""A restricted class's libraries have no instruction beyond its set, whatever the search tries."""

import platform
import random

import pytest

from tests.support import instructions, kernels
from tunefleet.compiler import traces
from tunefleet.compiler.build import build_candidate
from tunefleet.core import isas
from tunefleet.core.hardware import BFLOAT16_DOT, BYTE_DOT, Hardware
from tunefleet.errors import BadInput
from tunefleet.host import linkers
from tunefleet.protocol.spec import parse_job
from tunefleet.protocol.steps import BuildRequest
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.space import DeviceSpace


def newest(architecture, mcpu, vector_bits, *features, **options):
    """Nothing is run, so this host need not be one."""
    target = {"kind": "llvm", "mtriple": f"{architecture}-linux-gnu", "mcpu": mcpu, "num-cores": 2}
    return Hardware(
        model=mcpu,
        architecture=architecture,
        target=target | options,
        cores=2,
        vector_bits=vector_bits,
        vector_registers=32,
        l1_bytes=32 << 10,
        l2_bytes=1 << 20,
        features=features,
    )


ZEN = newest("x86_64", "znver4", 512, BYTE_DOT, BFLOAT16_DOT, mattr=["+avx512vnni"])
NEOVERSE = newest("aarch64", "neoverse-v1", 128)
BYTES = "matmul:m=8,n=32,k=64,dtype=uint8"
OPERATORS = [BYTES, "softmax:m=4,n=64,dtype=float16", "matmul:m=32,n=32,k=64,dtype=bfloat16"]
MATH = "C[i] = T.erf(A[i]) + T.tanh(A[i]) + T.floor(A[i])"

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86's binutils")


@pytest.fixture(scope="module")
def libraries_for(tmp_path_factory):
    found = linkers.find_linkers()
    functions = [
        *map(kernels.parse_operator, OPERATORS),
        *kernels.parse(tvmscript=kernels.elementwise(MATH, 256)),
    ]

    def build(hardware):
        folder, rng = tmp_path_factory.mktemp("libraries"), random.Random(0)
        for number, function in enumerate(functions):
            space = DeviceSpace(kernels.module_of(function), hardware)
            candidates = [space.candidate(Chooser(rng)) for _ in range(30)]
            schedule = space.schedule(min(candidates, key=lambda candidate: candidate.cycles))
            trace, linker = traces.encode(schedule.trace), found[hardware.architecture]
            request = BuildRequest(function.module_json, hardware.target, trace, linker=linker)
            (folder / f"{number}.so").write_bytes(build_candidate(request).content)
        return sorted(folder.iterdir())

    return build


def beyond(isa, libraries):
    return " ".join(each for library in libraries for each in instructions.beyond(isa, library))


@x86_only
@pytest.mark.slow
def test_each_level_of_x86_uses_its_own_instructions_and_no_others(libraries_for):
    built = {name: libraries_for(isas.restrict(ZEN, name)) for name in isas.NAMES[:4]}

    assert {name: beyond(name, built[name]) for name in built} == dict.fromkeys(built, "")
    assert {"vpdpbusd", "vdpbf16ps"} <= set(beyond("x86-64-v4", libraries_for(ZEN)).split())
    assert "%zmm" in beyond("x86-64-v3", built["x86-64-v4"])
    assert "%ymm" in beyond("x86-64-v2", built["x86-64-v3"])
    assert "roundps" in beyond("x86-64", built["x86-64-v2"])


@pytest.mark.slow
def test_arm_keeps_to_its_version(libraries_for):
    for name in ("armv8-a", "armv8.2-a"):
        assert beyond(name, libraries_for(isas.restrict(NEOVERSE, name))) == ""
    assert beyond("armv8.2-a", libraries_for(NEOVERSE))


def test_a_cpu_runs_a_level_only_with_all_of_it_and_of_those_below():
    sandy_bridge = (
        "cmov cx8 fxsr mmx sse sse2 cx16 lahf_lm popcnt pni ssse3 sse4_1 sse4_2 avx xsave"
    )
    haswell = f"{sandy_bridge} avx2 bmi1 bmi2 f16c fma abm movbe"
    skylake = f"{haswell} avx512f avx512bw avx512cd avx512dq avx512vl"

    def newest_for(flags, architecture="x86_64"):
        return isas.runnable_with(architecture, flags.split())[-1]

    assert newest_for(sandy_bridge) == newest_for(skylake.replace("fma", "")) == "x86-64-v2"
    assert newest_for(haswell) == newest_for(f"{haswell} avx512f avx512cd") == "x86-64-v3"
    assert newest_for(skylake) == "x86-64-v4"
    assert newest_for("fp asimd evtstrm crc32 cpuid", "aarch64") == "armv8-a"
    assert newest_for("fp asimd crc32 atomics asimdrdm dcpop asimddp", "aarch64") == "armv8.2-a"


def job_with(**fields):
    return parse_job({"workloads": [{"tvmscript": "unused"}], **fields})


@pytest.mark.parametrize("fields", [{"isa": " X86_64_V3"}, {"device": "cpu@x86-64-v3"}])
def test_an_isa_has_one_spelling(fields):
    assert job_with(**fields) == job_with(isa="x86-64-v3")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"isa": "avx2"}, "no instruction set 'avx2'.*x86-64-v3"),
        ({"device": "cpu@x86-64-v5"}, "no instruction set 'x86-64-v5'"),
        ({"device": "cpu@x86-64-v2", "isa": "x86-64-v3"}, "is not for isa x86-64-v3"),
        ({"device": "cuda", "isa": "x86-64-v3"}, "for a GPU"),
        ({"isa": ""}, "no instruction set"),
    ],
)
def test_a_wrong_isa_is_refused(fields, said):
    with pytest.raises(BadInput, match=said):
        job_with(**fields)
