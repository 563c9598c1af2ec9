"""A board's address and target, and the kernels that the search writes for Arm."""

import subprocess

import pytest

from tests.support import kernels
from tunefleet.compiler.board_targets import describe_board
from tunefleet.compiler.build import build_candidate
from tunefleet.core.processors import Processor, arm_flags, arm_name
from tunefleet.errors import BadInput
from tunefleet.protocol.boards import read_address
from tunefleet.protocol.steps import BuildRequest
from tunefleet.search.messages import SearchRequest
from tunefleet.search.proposals import propose

PI_4 = Processor("aarch64", arm_name(0x410FD083), arm_flags(0x887, 0), 4)
PI_5 = Processor("aarch64", arm_name(0x414FD0B1), arm_flags(0x119FFF, 0), 4)


def described(processor, target=None):
    return describe_board(processor, target, 64 << 10, 512 << 10)


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (" RPC://Pi.local:9090/ ", "rpc://pi.local:9090"),
        ("rpc://[::1]:9090/own", "rpc://[::1]:9090/own"),
        ("tracker://10.0.0.5:9190/Pi-5", "tracker://10.0.0.5:9190/Pi-5"),
    ],
)
def test_an_address_is_read_as_people_type_it(given, read):
    assert str(read_address(given)) == read


@pytest.mark.parametrize(
    "given", ["rpc://pi", "rpc:pi:9090", "rpc://pi:99999", "tracker://pi:9190", "rpc://pi:1/a b"]
)
def test_a_bad_address_is_refused_with_the_right_forms(given):
    with pytest.raises(BadInput, match="tracker://HOST:PORT/KEY"):
        read_address(given)


def test_a_known_core_is_named_and_another_gets_what_its_flags_say():
    unknown = Processor("aarch64", arm_name(0x511F8040), PI_5.flags, 8)

    assert [described(p).target["mcpu"] for p in (PI_4, PI_5)] == ["cortex-a72", "cortex-a76"]
    assert [described(p).features for p in (PI_4, PI_5, unknown)] == [(), *[("asimddp",)] * 2]
    assert described(unknown).target["mattr"] == ["+v8.2a", "+dotprod", "+fullfp16"]
    assert described(PI_5).class_name == "cpu-board-cortex-a76-4c"


def test_a_board_that_says_nothing_needs_a_target_and_takes_it():
    silent = Processor("x86_64", "", frozenset(), 2)

    with pytest.raises(BadInput, match="give its --target"):
        described(silent)
    assert described(silent, {"mcpu": "haswell"}).vector_bits == 256


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"mcpu": "cortex-a76"}, "would use asimddp"),
        ({"mattr": ["+dotprod"]}, "would use asimddp"),
        ({"mcpu": "cortex-a27"}, "knows no aarch64 CPU"),
        ({"mtriple": "x86_64-linux-gnu"}, "the board is aarch64"),
        ({"num-cores": 8}, "offers 4"),
        ({"kind": "cuda"}, "must be 'llvm'"),
        ({"mpcu": "cortex-a72"}, "mpcu"),
    ],
)
def test_a_wrong_target_is_refused(target, cause):
    with pytest.raises(BadInput, match=cause):
        described(PI_4, target)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_bytes_are_multiplied_by_sdot_only_where_it_exists(tmp_path, dtype):
    """`make test-aarch64` runs such kernels."""
    function = kernels.parse_operator(f"matmul:m=24,n=64,k=64,dtype={dtype}")

    def uses_it(processor):
        hardware, module = described(processor), function.module_json
        (first,) = propose(SearchRequest(module, hardware, 1, 0))
        request = BuildRequest(module, hardware.target, first.trace, (), "aarch64-linux-gnu-gcc")
        (tmp_path / "kernel.so").write_bytes(build_candidate(request).content)
        dump = ["aarch64-linux-gnu-objdump", "--disassemble", tmp_path / "kernel.so"]
        return "sdot\tv" in subprocess.check_output(dump, text=True)

    assert (uses_it(PI_5), uses_it(PI_4)) == (True, False)
