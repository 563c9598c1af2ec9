"""The steps that find out what a board is, connect to it, and check its health."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import tvm

from tunefleet.compiler import board_targets
from tunefleet.core.processors import Processor, arm_flags, arm_name
from tunefleet.errors import BadInput, BoardAway
from tunefleet.host import cpus
from tunefleet.service.children.serve import wrap_steps
from tunefleet_workers.measure.messages import Board, BoardQuestion
from tunefleet_workers.measure.runner.board import link, trackers

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_CHECKED_BYTES = 1 << 16
_KERNELS_ARCHITECTURE = {"x86": "x86_64", "aarch64": "aarch64"}


def describe(question: BoardQuestion) -> Board:
    address = question.address
    try:
        servers = trackers.count_servers(address)
    except OSError as error:
        raise BoardAway(address.complaint(str(error))) from None
    agents = {name: link.compile_agent(linker) for name, linker in question.linkers.items()}
    board = link.open_link(address, agents, question.patience_s)
    processor, cores = _processor(board)
    sizes = cpus.cache_sizes(cores[0], partial(_read, board))
    hardware = board_targets.describe_board(processor, question.target, **sizes)
    own = board.architecture
    return Board(
        address,
        agents[own],
        question.linkers[own],
        processor,
        hardware,
        servers,
        question.patience_s,
    )


def connect(wanted: Board) -> None:
    """A tracker may give another board each time, and a board may have been replaced."""
    agents = {wanted.processor.architecture: wanted.agent}
    try:
        board = link.open_link(wanted.address, agents, wanted.patience_s)
    except BadInput as error:
        raise BoardAway(wanted.address.complaint(str(error))) from None
    wrap_steps(link.explained)
    if (found := _processor(board)[0]) != wanted.processor:
        raise BoardAway(
            f"a board at {wanted.address} is now {found}, and was {wanted.processor}; "
            "give each kind of board a key and a worker of its own"
        )
    board.threads, board.linker = wanted.hardware.cores, wanted.linker


def check_health(_: None) -> None:
    assert link.current is not None
    written = np.frombuffer(np.random.default_rng(0).bytes(_CHECKED_BYTES), np.uint8)
    if not np.array_equal(tvm.runtime.tensor(written, link.current.device).numpy(), written):
        raise ArithmeticError("its memory does not give back what was written")
    link.current.start_threads()


def _processor(board: link.Link) -> tuple[Processor, list[int]]:
    mask = int.from_bytes(board.call("cores"), "little")
    cores = [core for core in range(mask.bit_length()) if mask >> core & 1]
    listing = _read(board, "/proc/cpuinfo")
    # An emulator of one program passes on what its host's kernel says here.
    native = re.match(r"cpu:type:(\w+)", _read(board, "/sys/devices/system/cpu/modalias"))
    kernels = _KERNELS_ARCHITECTURE.get(native[1]) if native else None
    kernels = kernels or _read(board, "/proc/sys/kernel/arch").strip() or board.architecture
    if board.architecture == "aarch64":
        flags = arm_flags(*(board.call("auxiliary", kind) for kind in (_AT_HWCAP, _AT_HWCAP2)))
        path = f"/sys/devices/system/cpu/cpu{cores[0]}/regs/identification/midr_el1"
        name = arm_name(int(_read(board, path) or "0", 16))
    else:
        flags, name = frozenset(cpus.flags(listing)), cpus.model_name("", listing)
    is_emulated = kernels != board.architecture
    return Processor(board.architecture, name, flags, len(cores), is_emulated), cores


def _read(board: link.Link, path: str | Path) -> str:
    return bytes(board.call("read", str(path))).decode(errors="replace")
