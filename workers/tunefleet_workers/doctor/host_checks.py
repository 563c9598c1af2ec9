"""Whether this host can build and time kernels."""

import os
import platform
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from tunefleet.errors import BadInput, TunefleetError
from tunefleet.host import disks, gpus, linkers, processes
from tunefleet.host.cores import device_cores, format_cores, shared_cores_warning
from tunefleet.host.memory import build_child_count
from tunefleet.host.versions import tvm_version, version_of
from tunefleet.protocol.children import ChildOptions
from tunefleet.service.children.core_lock import CoreLock
from tunefleet.service.children.handle import Child
from tunefleet.service.children.nursery import Nursery
from tunefleet.service.settings import Settings
from tunefleet_workers.build import toolchains
from tunefleet_workers.doctor.finding import Finding, failed, ok, warning

_TVM_PACKAGES = ("apache-tvm", "apache-tvm-ffi")
_SELF_TEST_LIMIT_S = 120


def check_host(settings: Settings) -> Iterator[Finding]:
    # Python passes over a TMPDIR that it cannot write to.
    temporary = Path(os.environ.get("TMPDIR") or tempfile.gettempdir())
    for folder in filter(disks.is_full, (settings.home, temporary)):
        yield failed("disk", f"the disk of {folder} is full; free some space there")
    # Whatever builds would fail for want of room, and be blamed for it.
    can_build = not disks.is_full(temporary)
    if can_build:
        yield from _tvm_and_linkers()
    yield _cores(settings)
    if gpus.has_driver():
        yield _gpus()
    if can_build and settings.cuda_compiler != "none":
        yield from _cuda_compiler(settings)


def _tvm_and_linkers() -> Iterator[Finding]:
    found = linkers.find_linkers()
    native = found.get(platform.machine())
    fault = _self_test(native)
    # If only the linked kernel fails, TVM is not to blame.
    tvm_fault = fault and (_self_test(None) if native else fault)
    yield _tvm(tvm_fault)
    if native is None:
        advice = linkers.install_advice(platform.machine())
        yield failed("compiler", f"nothing here links kernels for {platform.machine()}; {advice}")
    elif fault and not tvm_fault:
        yield failed(
            "compiler",
            f"a kernel linked by {native} does not load ({fault}); if {tempfile.gettempdir()} "
            "is mounted noexec, set TMPDIR to a folder that is not",
        )
    else:
        yield ok("compiler", ", ".join(f"{name} links for {kind}" for kind, name in found.items()))


def _gpus() -> Finding:
    try:
        return ok("gpus", gpus.listing(gpus.find_gpus()))
    except gpus.NoGpu as error:
        return warning("gpus", str(error))


def _cuda_compiler(settings: Settings) -> Iterator[Finding]:
    """Nothing, on a host that has nothing to do with CUDA."""
    wanted = settings.cuda_compiler
    if wanted == "auto" and not (gpus.has_driver() or toolchains.installed_cuda_compilers()):
        return
    options = ChildOptions(settings.build_memory_mb << 20, settings.lock_dir)
    try:
        with Nursery([]) as nursery, Child(nursery.address, options) as child:
            yield ok("cuda", f"{toolchains.working_cuda_compiler(child, wanted)} compiles a kernel")
    except TunefleetError as error:
        yield warning("cuda", str(error)) if wanted == "auto" else failed("cuda", error)


def _tvm(fault: str | None) -> Finding:
    pins = [r for r in metadata.requires("tunefleet") or () if r.split("==")[0] in _TVM_PACKAGES]
    installed = [f"{name}=={version_of(name)}" for name in _TVM_PACKAGES]
    remedy = f"run `pip install --force-reinstall --no-deps {' '.join(pins)}`"
    if set(installed) != set(pins):
        return failed("tvm", f"this has {' and '.join(installed)}; {remedy}")
    if fault:
        return failed("tvm", f"it cannot build and run a kernel ({fault}); {remedy}")
    return ok("tvm", f"{tvm_version()} builds and runs a kernel")


def _self_test(linker: str | None) -> str | None:
    """What went wrong, if anything."""
    command = processes.python_module("tunefleet.compiler.self_test", *filter(None, [linker]))
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SELF_TEST_LIMIT_S)
    except subprocess.TimeoutExpired:
        return f"no result in {_SELF_TEST_LIMIT_S} s"
    if done.returncode < 0:
        return f"it crashed with {signal.Signals(-done.returncode).name}"
    return (done.stderr.strip().splitlines() or ["no message"])[-1] if done.returncode else None


def _cores(settings: Settings) -> Finding:
    try:
        cores = device_cores(settings.cores)
        CoreLock(settings.lock_dir)
    except BadInput as error:
        return failed("cores", error)
    if advice := shared_cores_warning():
        return warning("cores", advice)
    children = settings.build_children or build_child_count()
    return ok("cores", f"{format_cores(cores)} would time kernels; {children} builds at once")
