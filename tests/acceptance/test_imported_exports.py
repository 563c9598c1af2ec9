"""An export that is imported into a second home belongs to the tasks that its job has there."""

import json
import shutil

import numpy as np
import pytest
from sqlalchemy import select

from tests.support import onnx_models
from tests.support.api import upload
from tests.support.program import matmul, warnings_of
from tunefleet.errors import BadInput
from tunefleet.formats import stock_files
from tunefleet_db.tables import Link, Task

pytestmark = pytest.mark.parametrize("backend", ["sqlite"])
by_release = pytest.mark.parametrize("is_first_release", [False, True])

DENSE = {"op": "dense", "params": {"m": 6, "n": 40, "k": 24}}
PLUGIN = """
import tunefleet
from tvm import te

def doubled(size: int, how):
    x = te.placeholder((size,), name="X")
    return [x, te.compute((size,), lambda i: how(x[i]), "Y")]

def by_sum(size: int):
    return doubled(size, lambda x: x + x)

def by_product(size: int):
    return doubled(size, lambda x: x * 2)

plugin = tunefleet.Plugin(
    operators=[tunefleet.Operator("twice", {"sum": by_sum, "product": by_product})],
    inputs={"judged": lambda rng, inputs: [rng.normal(size=a.shape) for a in inputs]},
    references={"judged": lambda a, b: a @ b},
)
"""


class Tuned:
    """A job that the first home has finished, with the files that it was given."""

    def __init__(self, cluster, workloads, **fields):
        self.workloads, self.fields = workloads, fields
        self.job = cluster.wait(self.submit_to(cluster))
        assert self.job["state"] == "succeeded", self.job
        self.export = cluster.export(self.job["id"])

    def submit_to(self, home):
        def sent(value):
            if isinstance(value, list):
                return [sent(each) for each in value]
            if isinstance(value, dict):
                return {name: sent(each) for name, each in value.items()}
            return upload(home, value.read_bytes()) if hasattr(value, "read_bytes") else value

        return home.submit(*sent(self.workloads), **sent(self.fields))

    def copy_of_export(self, site, is_first_release=False):
        folder = shutil.copytree(self.export, site.folder / "export")
        if is_first_release:
            edit_kernels(folder, lambda kernel: kernel.pop("conditions", None))
        return folder

    def tasks_in(self, home):
        """Those of the same job there, for the kernels that were exported."""
        exported = {task["name"] for task in self.job["tasks"] if task["file"]}
        return {n: i for n, i in ids_of(home.job(self.submit_to(home))).items() if n in exported}


def edit_kernels(folder, edit):
    result = json.loads((path := folder / "result.json").read_text())
    for kernel in result["kernels"]:
        edit(kernel)
    path.write_text(json.dumps(result))


def ids_of(job):
    return {task["name"]: task["id"] for task in job["tasks"]}


def imported_into(home, folder, **options):
    with home.client() as client:
        return home.job(client.import_database(folder, **options).id)


@pytest.fixture(scope="module")
def operators(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    np.savez(samples := folder / "samples.npz", X=np.ones((6, 24), "float32"))
    (plugin := folder / "twice.py").write_text(PLUGIN)
    workloads = [
        DENSE | {"name": "packed", "constants": ["W"]},
        {"op": "twice", "params": {"size": 96}},
        DENSE | {"name": "sampled", "inputs": samples, "input_ranges": {"W": [1, 2]}},
        matmul(6, 10, 14, name="judged"),
    ]
    workloads = [workload | {"trials": 1} for workload in workloads]
    tuned = Tuned(cluster, workloads, plugins=[plugin], flush_cache=True, tolerance={"rtol": 0.01})
    tuned.files = {"plugins": [plugin], "inputs": samples}
    return tuned


@pytest.fixture(scope="module")
def model(cluster, tmp_path_factory):
    """Its product's weights are large enough to be timed cold, if the whole model were large."""
    made = onnx_models.model(
        "(float[1,4,5,5] x) => (float[1,336] y)",
        "c = Conv (x, w0)\n f = Flatten (c)\n y = MatMul (f, w1)",
        w0=(8, 4, 1, 1),
        w1=(200, 336),
    )
    (path := tmp_path_factory.mktemp("model") / "wide.onnx").write_bytes(made.SerializeToString())
    return Tuned(cluster, [{"onnx": path, "trials": 1}])


@by_release
def test_operators_keep_their_names_conditions_and_own_records(
    operators, api, database, is_first_release
):
    # So that the two homes number their workloads differently.
    api.submit(matmul(2, 2, 2))
    folder = operators.copy_of_export(api.site, is_first_release)

    imported = imported_into(api, folder, **operators.files)

    assert (warnings_of(imported), imported["spec"]["tolerance"]["rtol"]) == ([], 0.01)
    assert ids_of(imported) == operators.tasks_in(api)
    assert len(set(ids_of(imported).values())) == 5
    with database.read() as session:
        traces = session.scalars(select(Link.own_traces).filter_by(job_id=imported["id"])).all()
    assert sum(map(len, traces)) == len((folder / stock_files.RECORDS).read_text().splitlines())


@by_release
def test_a_models_kernels_keep_their_constant_weights(model, api, is_first_release):
    imported = imported_into(api, model.copy_of_export(api.site, is_first_release))

    wanted = model.tasks_in(api)
    assert any("conv" in name for name in wanted) and any("matmul" in name for name in wanted)
    if is_first_release:
        assert "imported both ways" in imported["warnings"][0]
        assert set(wanted.values()) < set(ids_of(imported).values())
    else:
        assert (ids_of(imported), warnings_of(imported)) == (wanted, [])


def test_cold_weights_stay_cold(model, api, database):
    folder = model.copy_of_export(api.site)
    edit_kernels(folder, lambda kernel: kernel["conditions"].update(cold_constants=True))

    imported_into(api, folder)

    with database.read() as session:
        assert {each.cold_constants for each in session.scalars(select(Task.conditions))} == {True}


def test_what_an_import_was_not_given_is_named(operators, api):
    warnings = "\n".join(imported_into(api, operators.export)["warnings"])

    assert "had other plugins (plugin_1.py)" in warnings
    assert "sampled was tuned on sample inputs" in warnings
    assert "judged was tuned with a plugin's reference" in warnings


@pytest.mark.parametrize("content", ["", "{}", "[1,"])
def test_beside_another_result_file_a_database_is_a_bare_one(operators, api, content):
    (folder := operators.copy_of_export(api.site)).joinpath("result.json").write_text(content)

    imported = imported_into(api, folder)

    assert list(ids_of(imported)) == [f"workload_{line}" for line in range(1, 5)]
    assert "result.json is not that of an export" in imported["warnings"][0]


def test_conditions_that_do_not_fit_their_function_are_refused(operators, api):
    folder = operators.copy_of_export(api.site)
    edit_kernels(folder, lambda kernel: kernel["conditions"].update(constants=[7]))

    with pytest.raises(BadInput, match="kernel 'packed': its constants or ranges do not fit"):
        imported_into(api, folder)
