"""An ARM board as a device. No such board is here, so its rows stand in, and nothing is timed."""

import platform
import shutil
import subprocess

import pytest
from sqlalchemy import select

from tests.support.program import matmul
from tests.support.waiting import wait_for
from tunefleet.core.hardware import Hardware
from tunefleet.formats.shared_libraries import architecture_of
from tunefleet.host import linkers
from tunefleet.protocol import queues
from tunefleet_db.engine import Database
from tunefleet_db.queries import fleet, trials, workers
from tunefleet_db.tables import Trial, Worker

BOARD = Hardware(
    model="cortex-a76",
    architecture="aarch64",
    target={"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76", "num-cores": 4},
    cores=4,
    vector_bits=128,
    vector_registers=32,
    l1_bytes=64 << 10,
    l2_bytes=512 << 10,
)


@pytest.fixture
def without_cross_compiler(tmp_path):
    """A PATH on which the cross compiler is there by name, but cannot link."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("g++", "as", "ld"):
        (folder / name).symlink_to(shutil.which(name))
    for architecture in {"aarch64", "x86_64"} - {platform.machine()}:
        (folder / f"{architecture}-linux-gnu-g++").symlink_to(shutil.which("false"))
    return str(folder)


def test_only_compilers_that_work_count(without_cross_compiler, monkeypatch):
    assert linkers.find_linkers().keys() >= {"aarch64", platform.machine()}

    monkeypatch.setenv("PATH", without_cross_compiler)

    assert linkers.find_linkers().keys() == {platform.machine()}


def test_a_build_worker_links_real_aarch64_libraries(site):
    with site.up("--devices", "none") as cluster:
        database = Database(site.sqlite_url, pooled=False)
        with database.write() as session:
            device = fleet.register_device(session, "board", BOARD, "pi", "cpu:0-3", [0, 1, 2, 3])
            worker = Worker(id="pi", stage="measure", slots=1, host="pi", pid=1)
            worker.queues, worker.device_id = [queues.measure_queue("board")], device.id
            workers.beat(session, worker, 600)
        cluster.submit(matmul(64, 64, 64), trials=4)

        def libraries():
            with database.read() as session:
                searched = session.scalars(select(Trial).filter_by(origin="search"))
                return [
                    trials.library_of(session, trial) for trial in searched if trial.binary_blob
                ]

        built = wait_for(libraries, "the first batch")

    assert [architecture_of(library.content) for library in built] == ["aarch64"] * 4
    (site.folder / "kernel.so").write_bytes(built[0].content)
    dump = ["aarch64-linux-gnu-objdump", "--disassemble", site.folder / "kernel.so"]
    listing = subprocess.check_output(dump, text=True)
    assert "<__tvm_ffi_main>:" in listing
    assert "fmla\tv" in listing
