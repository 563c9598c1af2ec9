"""The Python client: on its own embedded cluster, on a server, and in a notebook."""

import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from tvm import s_tir, te

import tunefleet
from tests.support import kernels, onnx_models
from tests.support.program import EXAMPLES, matmul, warnings_of
from tunefleet.errors import BadInput, Conflict


def test_with_no_server_it_runs_the_embedded_cluster_and_stops_it(site):
    printed = site.python(EXAMPLES / "python_client.py")

    assert "measured 2 schedules of our own" in printed
    assert printed.endswith("matches NumPy\n")
    assert not (site.home / "cluster.json").exists()
    assert not [p for p in psutil.process_iter(["environ"]) if str(site.home) in str(p.info)]


def test_a_job_can_be_outwaited_cancelled_and_found_again(cluster):
    with cluster.client() as client:
        job = client.submit(matmul(90, 91, 92), matmul(93, 94, 95), trials=100_000)
        with pytest.raises(TimeoutError, match="goes on"):
            job.wait(timeout=0.01)
        job.cancel()

        assert client.job(job.id).wait().status().state == "cancelled"
        with pytest.raises(BadInput, match="several tasks; name one of matmul_m90"):
            job.module()


def test_a_model_and_tensors_with_inputs_of_their_own(cluster):
    model = onnx_models.model("(float[2,12] x) => (float[2,6] y)", "y = MatMul (x, w)", w=(12, 6))
    table, ids = te.placeholder((9,), name="table"), te.placeholder((4,), "int32", "ids")
    looked_up = te.compute((4,), lambda i: table[ids[i] * 2], "Y")
    workload = tunefleet.Workload([looked_up], name="lookup", inputs={"ids": [0, 1, 4, 2]})

    with cluster.client() as client:
        job = client.submit(model, workload, trials=4)
        with pytest.raises(Conflict):
            job.module()
        library, schedule = job.wait().module(), job.schedule("lookup")

    assert not warnings_of(job.status().model_dump())
    assert library.implements_function("vm_load_executable")
    assert [str(parameter.name) for parameter in schedule.mod["main"].params] == [
        "ids",
        "table",
        "Y",
    ]


def test_what_cannot_be_sent_is_refused_before_any_cluster_starts(tmp_path):
    schedule = s_tir.Schedule(kernels.module_of(kernels.parse_operator("softmax:m=2,n=2")))
    unpicklable = tunefleet.Plugin(initializer=lambda: schedule)
    client = tunefleet.Client(home=tmp_path / "home")

    for arguments, fields, cause in [
        ([[schedule]], {}, r"submit\(function, schedules="),
        ([3.5], {}, "a float is no workload"),
        (["softmax:m=2,n=2"], {"trails": 3}, "did you mean 'trials'"),
        (["softmax:m=2,n=2"], {"plugins": [unpicklable]}, "cannot be pickled"),
    ]:
        with pytest.raises(BadInput, match=cause):
            client.submit(*arguments, **fields)
    assert not (tmp_path / "home").exists()


def test_a_notebook_shows_progress_in_one_output(cluster, tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    code = f"""
import tunefleet
client = tunefleet.Client({cluster.url!r}, {cluster.token!r})
job = client.tune("softmax:m=21,n=33", trials=2)
"""
    manager, notebook = start_new_kernel()
    messages = []
    try:
        reply = notebook.execute_interactive(code, timeout=120, output_hook=messages.append)
    finally:
        notebook.stop_channels()
        manager.shutdown_kernel(now=True)

    assert reply["content"]["status"] == "ok", reply["content"]
    kinds = [message["msg_type"] for message in messages]
    assert (kinds.count("display_data"), kinds.count("stream")) == (1, 0)
    last = next(m for m in reversed(messages) if m["msg_type"] == "update_display_data")
    assert "succeeded: 2 trials" in last["content"]["data"]["text/plain"]
