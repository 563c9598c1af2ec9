import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest

from tests.support.program import still_running
from tests.support.waiting import wait_for
from tunefleet.errors import BadInput
from tunefleet.host import memory
from tunefleet.protocol.children import ChildOptions, Fault, Step
from tunefleet.service.children.core_lock import CoreLock
from tunefleet.service.children.handle import Aborted, Child
from tunefleet.service.children.nursery import Nursery

ACT, LITTER, ENVIRONMENT, AFFINITY, LOG_UNTIL = (
    Step("tests.support.steps", name)
    for name in ("act", "litter", "environment", "affinity", "log_until")
)
CORES = tuple(sorted(os.sched_getaffinity(0)))


@pytest.fixture(scope="module")
def light_nursery():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        patch.setenv("TUNEFLEET_ADMIN_TOKEN", "secret")
        with Nursery(["tests.support.steps"]) as nursery:
            yield nursery.address


@pytest.fixture
def new_child(light_nursery, tmp_path):
    children = []

    def make(memory_mb=1000, **options):
        children.append(Child(light_nursery, ChildOptions(memory_mb << 20, tmp_path, **options)))
        return children[-1]

    yield make
    for child in children:
        child.close()


@pytest.mark.parametrize(
    ("what", "limit_s", "kind", "text"),
    [
        ("raise", 60, "error", "KeyError: 'no such thing'"),
        ("segfault", 60, "crash", "SIGSEGV.*last words"),
        ("exit", 60, "crash", "status 7"),
        ("hang", 0.1, "timeout", "timed out"),
        ("hang deaf", 0.5, "timeout", "timed out"),
        ("eat", 60, "memory", "memory"),
    ],
)
def test_a_fault_is_named_and_the_child_is_replaced(new_child, what, limit_s, kind, text):
    child = new_child(memory_mb=100)
    first = child.run(ACT, "nothing", 60)

    with pytest.raises(Fault, match=text) as raised:
        child.run(ACT, what, limit_s)

    assert raised.value.kind == kind
    assert not psutil.pid_exists(first)
    assert child.run(ACT, "nothing", 60) != first


def test_a_child_is_kept_until_it_has_grown(new_child):
    child = new_child()

    pids = [child.run(ACT, what, 60) for what in ("nothing", "nothing", "leak", "nothing")]

    assert pids[0] == pids[1] == pids[2] != pids[3]


def test_bad_input_passes_through(new_child):
    with pytest.raises(BadInput, match="that is wrong"):
        new_child().run(ACT, "refuse", 60)


def test_a_child_sees_no_secrets(new_child):
    assert "secret" not in new_child().run(ENVIRONMENT, None, 60).values()


def test_a_childs_files_and_processes_go_with_it(new_child):
    child = new_child()
    file, pid = child.run(LITTER, None, 60)
    grandchild = psutil.Process(pid)

    child.close()

    assert not Path(file).exists()
    wait_for(lambda: not still_running([grandchild]), "the grandchild to end")


def test_a_child_killed_while_idle_costs_no_step(new_child):
    child = new_child()
    first = child.run(ACT, "nothing", 60)
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(first), "the child to end")

    assert child.run(ACT, "nothing", 60) != first


def test_a_killed_zygote_is_restarted(new_child):
    child = new_child()
    first = psutil.Process(child.run(ACT, "nothing", 60))

    first.parent().kill()
    wait_for(lambda: not still_running([first]), "the child to die with its parent")

    assert child.run(ACT, "nothing", 60) != first.pid


def test_abort_ends_a_step_without_a_fault(new_child):
    child = new_child()
    threading.Timer(0.1, child.abort).start()

    with pytest.raises(Aborted):
        child.run(ACT, "hang", 600)

    child.resume()
    assert child.run(ACT, "nothing", 60)


def test_children_die_with_a_killed_service(light_nursery, tmp_path):
    code = (
        "from tunefleet.service.children.handle import *; from pathlib import Path\n"
        f"child = Child({light_nursery!r}, ChildOptions(1 << 30, Path({str(tmp_path)!r})))\n"
        "act = Step('tests.support.steps', 'act')\n"
        "print(child.run(act, 'nothing', 60), flush=True); child.run(act, 'hang', 600)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as service:
        pid = int(service.stdout.readline())
        service.kill()

    wait_for(lambda: not psutil.pid_exists(pid), "the child to end")


def waiters_on(folder):
    inode = (folder / "cores.lock").stat().st_ino
    lines = Path("/proc/locks").read_text().splitlines()
    return sum("->" in line and f":{inode} " in line for line in lines)


def test_a_timing_waits_for_running_builds_and_goes_before_new_ones(new_child, tmp_path):
    log, release = tmp_path / "log", tmp_path / "release"
    log.touch()
    with ThreadPoolExecutor(4) as threads:

        def start(name, turn):
            return threads.submit(new_child(turn=turn).run, LOG_UNTIL, (log, name, release), 60)

        steps = [start("build", "shared"), start("build", "shared")]
        wait_for(lambda: log.read_text().count("starts") == 2, "two builds at once")
        steps.append(start("timing", "exclusive"))
        wait_for(lambda: waiters_on(tmp_path) == 1, "the timing to queue")
        steps.append(start("late", "shared"))
        wait_for(lambda: waiters_on(tmp_path) == 2, "the late build to queue")
        release.touch()
        for step in steps:
            step.result()

    after_builds = log.read_text().splitlines()[4:]
    assert after_builds == ["timing starts", "timing ends", "late starts", "late ends"]


def test_waiting_for_a_turn_does_not_count_toward_a_timeout(new_child, tmp_path):
    lock, child = CoreLock(tmp_path), new_child(turn="shared")
    lock.acquire(CORES, "exclusive")
    with ThreadPoolExecutor(1) as threads:
        step = threads.submit(child.run, ACT, "nothing", 1)
        ended_early = wait([step], timeout=2).done
        lock.release()

        assert not ended_early
        assert step.result()


def test_a_long_step_is_paused_for_a_timing_and_the_pause_is_not_its_time(new_child, tmp_path):
    log, release, lock = tmp_path / "log", tmp_path / "release", CoreLock(tmp_path)
    child, limit_s = new_child(patience_s=600), 3
    process = psutil.Process(child.run(ACT, "nothing", 60))
    with ThreadPoolExecutor(1) as threads:
        step = threads.submit(child.run, LOG_UNTIL, (log, "parse", release), limit_s)
        wait_for(log.exists, "the step to start")

        lock.acquire(CORES, "exclusive")

        wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the step to pause")
        release.touch()
        assert not wait([step], timeout=limit_s).done
        lock.release()
        step.result()


def test_a_child_that_can_be_paused_outwaits_no_timing_and_still_times_out(new_child, tmp_path):
    lock, child = CoreLock(tmp_path), new_child(patience_s=0.1)
    lock.acquire(CORES, "exclusive")
    family = psutil.Process(child.run(ACT, "nothing", 60)).children()

    with pytest.raises(Fault, match="timed out"):
        child.run(ACT, "hang", 0.1)

    assert len(family) == 1
    wait_for(lambda: not still_running(family), "the warden to end")
    lock.release()


@pytest.mark.skipif(len(CORES) < 2, reason="needs a core to spare")
def test_builds_keep_off_a_devices_cores_when_there_are_others(new_child, tmp_path):
    child, lock = new_child(turn="shared"), CoreLock(tmp_path)

    lock.mark_device(CORES[:1])
    assert child.run(AFFINITY, None, 60) == set(CORES[1:])
    lock.mark_device(CORES)
    assert child.run(AFFINITY, None, 60) == set(CORES)


def test_a_nursery_starts_without_importing_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("")
    (tmp_path / "curious.py").write_text(
        "import importlib, importlib.util\n"
        "FOUND_EARLY = importlib.util.find_spec('torch') is not None\n"
        "def found(_): return FOUND_EARLY, importlib.import_module('torch').__name__\n"
    )

    with (
        Nursery(["curious"], {"PYTHONPATH": str(tmp_path)}) as nursery,
        Child(nursery.address, ChildOptions(1000 << 20, tmp_path)) as child,
    ):
        assert child.run(Step("curious", "found"), None, 30) == (False, "torch")


def test_in_a_container_each_child_keeps_to_its_share(new_child, monkeypatch):
    monkeypatch.setattr(memory, "room_for_children", lambda: 1200 << 20)
    one_of_four, alone = new_child(4096, one_of=4), new_child(4096)

    with pytest.raises(Fault, match="memory") as raised:
        one_of_four.run(ACT, "leak", 60)
    assert raised.value.kind == "memory"
    assert alone.run(ACT, "leak", 60)
    with one_of_four.with_room(1):
        assert one_of_four.run(ACT, "leak", 60)
