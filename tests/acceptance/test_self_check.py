"""The pack that is carried to a GPU host, run where there is none: on the CPU, and emulated."""

from dataclasses import replace

import pytest

from tests.support import emulated_gpu
from tests.support.packs import run_pack
from tunefleet.host import linkers
from tunefleet.host.typical_gpus import typical_gpu
from tunefleet_workers.build.toolchains import Toolchains
from tunefleet_workers.packs import archive
from tunefleet_workers.packs.self_check import building


@pytest.mark.long
def test_one_command_packs_and_one_checks(site):
    site.run("pack-check", "check.sh", "rms_norm:m=4,n=64", "--arch", "9.0", "--candidates", 1)

    status, lines = run_pack(site.folder / "check.sh", "--device", "cpu")

    assert (site.folder / "check.sh").stat().st_size < 64 << 20
    assert (status, lines[-1]) == (0, "16 of 16 passed"), lines
    assert any(line.startswith("PASS  rms_norm:m=4,n=64 is verified") for line in lines)
    assert "exists" in site.run("pack-check", "check.sh", status=2).stderr
    assert "sm_90" in site.run("pack-check", "other.sh", "--arch", "hopper", status=2).stderr


@pytest.mark.long
def test_a_pack_checks_a_gpu_and_fails_where_it_should(tmp_path):
    emulated = emulated_gpu.EmulatedGpus(tmp_path, [emulated_gpu.A100, emulated_gpu.H100])
    functions = building.parse_operators(["matmul:m=32,n=32,k=32,dtype=float16"])
    with emulated.compiling():
        tools = Toolchains(linkers.find_linkers(), "nvrtc")
        suite = building.build_suite(typical_gpu(90), tools, functions, 1)
    kernels = suite.misbehaving.candidates
    broken = replace(suite.misbehaving, name="broken", candidates={"bad": kernels["unwritten"]})
    suite.workloads.append(broken)
    kernels["wrong"] = kernels["right"]
    archive.write_pack(tmp_path / "check.sh", "self_check", {"sm_90": suite}, True)

    status, lines = run_pack(tmp_path / "check.sh", "--device", "cuda:1", **emulated.environment)
    other_status, other = run_pack(tmp_path / "check.sh", **emulated.environment)

    assert (status, lines[-1]) == (1, "11 of 14 passed"), lines
    assert [line.partition(":")[0] for line in lines if line.startswith("FAIL")] == [
        "FAIL  broken is verified and timed",
        "FAIL  one wrong value is caught",
        "FAIL  the final race ranks the right kernels only",
    ]
    assert f"cuda-h100-80gb-hbm3, {emulated_gpu.uuid_of(1)}, sm_90a, 132 " in lines[0]
    assert any("replaced" in line and "illegal memory access" in line for line in lines)
    assert other_status == 1
    assert other[0].endswith("pack again with --arch sm_80")
