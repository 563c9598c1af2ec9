"""The runtime that users ship: its calls, its refusals, and the CPUs that it runs on."""

import gc
import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import onnx_models, shipping
from tests.support.kernels import HARDWARE
from tests.support.shipping import text_inputs, text_model
from tests.support.waiting import wait_for
from tunefleet.host.cores import usable_cores
from tunefleet_runtime import CannotLoad, InvalidArgument, Session

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("session")]


def scheduled(source, **options):
    parsed = onnx_models.parse(source)
    return onnx_models.build(parsed, kernels=onnx_models.first_guesses(parsed), **options)


@pytest.fixture(scope="module")
def export():
    return scheduled(text_model(), for_stock=True)


@pytest.fixture(scope="module")
def retrained():
    return scheduled(text_model(seed=1))


def assert_right(outputs, inputs, seed=0):
    expected = onnx_models.unoptimised(text_model(seed)).run(None, inputs)
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_it_answers_as_onnxruntime_does(export):
    ours, theirs, inputs = Session(export), onnx_models.unoptimised(text_model()), text_inputs()

    for call in ("get_inputs", "get_outputs"):
        a, b = ([(x.name, x.shape, x.type) for x in getattr(s, call)()] for s in (ours, theirs))
        assert a == b
    metadata = vars(ours.get_modelmeta())
    assert metadata == {name: getattr(theirs.get_modelmeta(), name) for name in metadata}
    first = ours.run(None, inputs)
    ours.run(None, text_inputs(1))
    assert_right(first, inputs)
    assert_right(ours.run(["pooled", "states"], inputs)[::-1], inputs)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        lambda x: x.astype(">i8"),
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["list", "big-endian", "strided", "unaligned and read-only"],
)
def test_an_input_may_lie_in_memory_in_any_way(export, form):
    inputs = text_inputs()

    assert_right(Session(export).run(None, {n: form(x) for n, x in inputs.items()}), inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": None}, "'ids' is missing; the model takes 'ids', 'mask'"),
        ({"idz": np.ones(1)}, "'idz' is unknown; the model takes 'ids', 'mask'"),
        ({"ids": np.ones((1, 48), "int32")}, "'ids' holds int32, but the model takes int64"),
        ({"ids": [[0.5] * 48]}, "'ids' holds float64, but the model takes int64"),
        ({"ids": [[1], [1, 2]]}, "'ids' is not an array"),
        ({"mask": np.ones((48, 1), "int64")}, r"shape \[48, 1\], but .* tuned for \[1, 48\]"),
        ({"ids": np.full((1, 48), 50)}, "index 50 is not in the range from -50 to 49, where 'ids'"),
        ({"ids": np.full((1, 48), -51)}, "index -51 is not in the range"),
    ],
)
def test_a_wrong_input_is_named_and_spoils_no_later_run(export, change, message):
    session, inputs = Session(export), text_inputs()

    with pytest.raises(InvalidArgument, match=message):
        session.run(None, {name: x for name, x in (inputs | change).items() if x is not None})

    assert_right(session.run(None, inputs), inputs)


def test_wrong_calls_are_explained(export):
    with pytest.raises(InvalidArgument, match="'state' is unknown; the model gives 'states'"):
        Session(export).run(["state"], text_inputs())
    with pytest.raises(InvalidArgument, match="the inputs by name"):
        Session(export).run(None, list(text_inputs().values()))
    for threads in (-1, 2**32 + 1, "2"):
        with pytest.raises(InvalidArgument, match="give a number from 1"):
            Session(export, threads)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model_weights.bin", lambda own, _: own[:-1], "bytes; copy it again"),
        ("model_weights.bin", lambda _, other: other, "not from the same export"),
        ("model_weights.bin", None, "cannot be read"),
        ("model_session.so", lambda own, _: own[: len(own) // 2], "cut short"),
        ("model_session.so", lambda *_: b"", "cut short"),
        ("model_session.so", None, "model_session.so"),
    ],
)
def test_a_damaged_export_is_refused(export, retrained, tmp_path, file, damage, message):
    folder = Path(shutil.copytree(export, tmp_path / "copy"))
    (folder / file).unlink()
    if damage:
        (folder / file).write_bytes(damage(*((f / file).read_bytes() for f in (export, retrained))))

    with pytest.raises(CannotLoad, match=message):
        Session(folder)
    program = shipping.compile_example(tmp_path, "g++", "-x", "c++")
    done = shipping.run_example([program], folder, text_inputs(), tmp_path)
    assert (done.returncode, message in done.stderr) == (1, True)


def test_a_new_export_at_an_old_path_runs_beside_the_old_one_and_tvm(export, retrained, tmp_path):
    folder, inputs = tmp_path / "live", text_inputs()
    shutil.copytree(export, folder)
    old, in_tvm = Session(folder), onnx_models.in_stock_tvm(export)
    shutil.rmtree(folder)
    shutil.copytree(retrained, folder)

    new = Session(folder)

    assert_right(new.run(None, inputs), inputs, seed=1)
    assert_right(in_tvm(inputs["ids"], inputs["mask"]), inputs)
    assert_right(old.run(None, inputs), inputs)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_callers_at_once_each_get_their_own_answer(export, threads):
    session, feeds = Session(export, threads), [text_inputs(seed) for seed in range(4)]
    alone = [Session(export, 1).run(None, feed) for feed in feeds]

    with ThreadPoolExecutor(len(feeds)) as callers:
        answers = list(callers.map(lambda feed: session.run(None, feed), feeds * 200))

    np.testing.assert_equal(answers, alone * 200)


def test_a_session_takes_the_threads_it_is_given_and_leaves_nothing_behind(export):
    gc.collect()
    process = psutil.Process()
    before, descriptors = {thread.id for thread in process.threads()}, process.num_fds()

    session = Session(export, 5)
    session.run(None, text_inputs())

    own = {thread.id for thread in process.threads()} - before
    assert (session.threads, len(own)) == (5, 4)
    del session
    wait_for(lambda: own.isdisjoint(t.id for t in process.threads()), "its threads to end")
    assert process.num_fds() <= descriptors
    assert "model_session" not in Path("/proc/self/maps").read_text()


def test_by_default_it_takes_no_more_threads_than_it_has_cpus(export):
    allowed = os.sched_getaffinity(0)
    assert Session(export).threads == len(usable_cores())
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert Session(export).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


def built_for(monkeypatch, architecture, cpu, vector_bits, linker=None):
    target = {"kind": "llvm", "mtriple": f"{architecture}-linux-gnu", "mcpu": cpu, "num-cores": 2}
    facts = {"architecture": architecture, "target": target, "vector_bits": vector_bits}
    monkeypatch.setattr(onnx_models, "HARDWARE", HARDWARE.model_copy(update=facts))
    return scheduled(text_model(), linker=linker)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="there is no compiler for x86")
def test_a_cpu_is_refused_only_if_it_lacks_an_instruction_in_the_code(monkeypatch, tmp_path):
    export, inputs = built_for(monkeypatch, "x86_64", "znver3", 256), text_inputs()
    program = shipping.compile_example(tmp_path, "gcc", "-std=c99")

    old, intel = (
        shipping.run_example(["qemu-x86_64", "-cpu", cpu, program], export, inputs, tmp_path)
        for cpu in ("Nehalem", "Haswell")
    )

    assert old.returncode == 1
    assert "instructions that this CPU lacks (avx, " in old.stderr
    shipping.assert_printed(intel, text_model(), inputs)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run it natively")
def test_a_library_for_arm_runs_on_an_emulated_one(monkeypatch, tmp_path):
    compiler, inputs = "aarch64-linux-gnu-gcc", text_inputs()
    export = built_for(monkeypatch, "aarch64", "cortex-a76", 128, compiler)
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
    program = shipping.compile_example(tmp_path, compiler)

    old, own = (
        shipping.run_example([*emulator, cpu, program], export, inputs, tmp_path)
        for cpu in ("cortex-a53", "cortex-a76")
    )

    assert (old.returncode, "dotprod" in old.stderr) == (1, True)
    shipping.assert_printed(own, text_model(), inputs)
    with pytest.raises(CannotLoad, match="is for Linux on aarch64, and this is Linux on x86_64"):
        Session(export)
