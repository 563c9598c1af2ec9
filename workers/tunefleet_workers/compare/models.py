"""Races two models, each in a process that is stopped while the other runs."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunefleet.compiler.patches.thread_pool import start_thread_pool
from tunefleet.core import model_files, tensors
from tunefleet.core.tensors import Array
from tunefleet.errors import BadInput, suggest
from tunefleet_runtime import Session
from tunefleet_workers.compare.messages import ModelRace, Rounds
from tunefleet_workers.measure.model_check.differences import distance
from tunefleet_workers.measure.model_check.peer import Peer, Run
from tunefleet_workers.measure.model_check.timing import is_erratic
from tunefleet_workers.measure.model_check.whole import arrays_of

_HEATS, _ROUNDS_A_HEAT, _HEAT_S = 4, 8, 2.0
_AGREE_WITHIN = 1e-3


def race_models(race: ModelRace) -> Rounds:
    """Each heat has processes of its own, since where their memory lies can favour one."""
    feed, times_s = _feed(race), list[tuple[float, float]]()
    opens = [partial(_open, folder, race.on_gpu) for folder in race.folders]
    for heat in range(_HEATS):
        with (
            Peer("the first", opens[0], [feed]) as first,
            Peer("the second", opens[1], [feed]) as second,
        ):
            outputs = [side.outputs(0) for side in (first, second)]
            end, deadline = len(times_s), time.monotonic() + _HEAT_S
            while len(times_s) - end < (_ROUNDS_A_HEAT if time.monotonic() < deadline else 2):
                turns = [side.turn() for side in (first, second, second, first)]
                times_s += [(turns[0], turns[1]), (turns[3], turns[2])]
        if not heat:
            difference = _difference(*outputs)
    agrees = difference is not None and difference <= _AGREE_WITHIN
    return Rounds(times_s, difference, agrees, any(map(is_erratic, zip(*times_s, strict=True))))


def _feed(race: ModelRace) -> dict[str, Array]:
    """Without samples, integers are 1, which suits ids, masks and lengths alike."""
    given = tensors.read_samples(race.samples, "--inputs") if race.samples else {}
    names, rng = [each.name for each in race.inputs], np.random.default_rng(0)
    for name in given.keys() - set(names):
        raise BadInput(f"--inputs: the model has no input '{name}' ({suggest(name, names)})")
    feed = {}
    for each in race.inputs:
        dtype, shape = tensors.numpy_type(each.dtype), race.shapes.get(each.name, each.shape)
        if each.name in given:
            feed[each.name] = given[each.name].astype(dtype)
        elif not all(isinstance(size, int) for size in shape):
            raise BadInput(f"the size of '{each.name}' varies; give a sample of it as --inputs")
        else:
            feed[each.name] = np.asarray(
                rng.random(shape) if "float" in each.dtype else np.ones(shape), dtype
            )
    return feed


def _open(folder: Path, on_gpu: bool) -> Run:
    if on_gpu or (folder / model_files.SESSION_LIBRARY).exists():
        session = Session(folder)
        return lambda feed: arrays_of(session.run(None, feed))
    # The first release had no sessions.
    start_thread_pool()
    library = tvm.runtime.load_module(str(folder / model_files.STOCK_LIBRARY))
    main = tvm.relax.VirtualMachine(library, tvm.cpu())["main"]
    return lambda feed: arrays_of(main(*map(tvm.runtime.tensor, feed.values())))


def _difference(first: Sequence[Any], second: Sequence[Any]) -> float | None:
    if len(first) != len(second):
        return None
    pairs = zip(first, second, strict=True)
    largest = max((distance(b.astype(a.dtype), a).largest for a, b in pairs), default=0.0)
    return largest if np.isfinite(largest) else None
