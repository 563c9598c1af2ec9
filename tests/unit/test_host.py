import os
from types import SimpleNamespace

import psutil
import pytest

from tunefleet.errors import BadInput
from tunefleet.host.cores import format_cores, parse_cores, shared_cores_warning
from tunefleet.host.memory import build_child_count, room_for_children

GIB = 1 << 30
V1 = "5:cpu,cpuacct:/pod\n4:memory:/pod\n"
V2 = "0::/pod/container\n"


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))


@pytest.mark.parametrize(
    ("groups", "files", "children"),
    [
        (V2, {}, 16),
        (V2, {"pod/container/cpu.max": "max 100000", "pod/container/memory.max": "max"}, 16),
        (V2, {"pod/container/cpu.max": "350000 100000"}, 3),
        (V2, {"pod/cpu.max": "50000 100000"}, 1),
        (V2, {"memory.max": 6 * GIB, "memory.current": 2 * GIB}, 4),
        (
            V2,
            {
                "memory.max": 6 * GIB,
                "memory.current": 5 * GIB,
                "memory.stat": f"inactive_file {GIB}",
            },
            2,
        ),
        (V2, {"pod/memory.max": GIB // 2}, 1),
        (V1, {"cpu/pod/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_period_us": 100000}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": 500000, "cpu/cpu.cfs_period_us": 100000}, 5),
        (V1, {"memory/pod/memory.limit_in_bytes": 3 * GIB}, 3),
    ],
)
def test_build_children_follow_a_containers_limits(tmp_path, groups, files, children):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))

    assert build_child_count(tmp_path) == children


def test_build_children_follow_the_machines_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5 * GIB))

    assert build_child_count(tmp_path) == 5


@pytest.mark.parametrize(
    ("limit", "room"), [("max", None), (1 << 62, None), (4 * GIB, 3.5 * GIB), (GIB // 2, GIB // 8)]
)
def test_children_get_what_their_service_leaves_of_a_container(tmp_path, monkeypatch, limit, room):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    for name, text in (("proc/self/cgroup", V2), ("sys/fs/cgroup/pod/memory.max", limit)):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(str(text))

    assert room_for_children(tmp_path) == room


def test_core_lists_read_and_print_alike():
    assert parse_cores("8, 0-2,3") == (0, 1, 2, 3, 8)
    assert format_cores([8, 0, 1, 2, 3]) == "0-3,8"


@pytest.mark.parametrize("text", ["", "a", "3-1", "-1", "16", "0-99999999999"])
def test_bad_core_lists_are_refused(text):
    with pytest.raises(BadInput, match="cores"):
        parse_cores(text)


def test_a_quota_without_cores_of_its_own_is_warned_of(tmp_path):
    assert shared_cores_warning(tmp_path) is None
    for name, text in (("proc/self/cgroup", V2), ("sys/fs/cgroup/pod/cpu.max", "200000 100000")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    assert "2 of 16 cores" in shared_cores_warning(tmp_path)
