"""Runs each case in a process of its own, so that a crash or a hang costs one case."""

import multiprocessing
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.fuzz.cases import Outcome
from tunefleet.host.cores import usable_cores
from tunefleet.session_library import linking

_LIMIT_S = 300
_forking = threading.Lock()


def in_children(judge, cases):
    """The outcomes in order. Each case is the judge's arguments."""
    with ThreadPoolExecutor(len(usable_cores())) as pool:
        yield from pool.map(partial(_in_a_child, judge), cases)


def _in_a_child(judge, case):
    with _forking:
        # Once, and not in every child.
        linking._executor(None)
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_try, args=(writer, judge, case))
        child.start()
        writer.close()
    try:
        return reader.recv() if reader.poll(_LIMIT_S) else Outcome("wrong", "it hung")
    except EOFError:
        return Outcome("wrong", "it crashed")
    finally:
        child.kill()
        child.join()


def _try(writer, judge, case):
    try:
        writer.send(judge(*case))
    except Exception:
        writer.send(
            Outcome(
                "wrong",
                traceback.format_exc(limit=-1).strip()[
                    -int(__import__("os").environ.get("TAIL", 500)) :
                ],
            )
        )
