"""Schemathesis on the API's own description, with the ids of real things, on both databases.

`make test-api` runs it longer, and prints the answers' counts.
"""

import hashlib
import io
import json
import os
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support import kernels, onnx_models, rows
from tests.support.api import measured_job, upload
from tests.support.program import holder_of, matmul
from tunefleet.core import catalog, limits, model_files
from tunefleet.core.model_plan import Plan
from tunefleet.core.profiles import Profile
from tunefleet.formats import stock_files
from tunefleet.protocol import steps
from tunefleet.protocol.operator_strings import read_operator
from tunefleet.search.rounds import Results
from tunefleet_db.queries import blobs, job_models
from tunefleet_db.tables import Link

EXAMPLES = int(os.environ.get("API_EXAMPLES", "4"))
PIECE = b"piece"
SEED = int(os.environ.get("API_SEED", "0"))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
BODIES = {"POST /v1/jobs": 6, "POST /v1/imports": 3, "POST /v1/rounds": 6}
"""These get this many times the examples, since they have by far the most to vary."""

one_of = st.sampled_from
LABELS = one_of(["x", "😀" * 200, "model", "..", "a/b", "%s'\"\\", "", "\u202e"])
TRIALS = one_of([1, limits.MAX_TRIALS])
SECONDS = one_of([5e-324, 1, limits.MAX_SECONDS])
PRIORITIES = one_of([-1_000_000, 1_000_000])
AMOUNTS = one_of([0, 5e-324, 1.7e308])
VALUES = one_of([0, -1, 1, 2**31, 2**63, 10**400, 1e308, True, "", "\0", "\ud800", [], None])
TRACES = st.lists(VALUES.map(lambda v: [[["GetSBlock", [v], [v, "main"], ["b0"]]], [[0, v]]]))


def profiled_job(api, database):
    link_id = rows.add_job(database, "profiled", "matmul:m=9,n=9,k=9")
    api.http.post("/v1/jobs/profiled/cancel")
    plan = Plan(sites=[], layout_changes={}, other_calls={}, guessed_s={})
    amounts = dict.fromkeys(("latency_s", "unaccounted_s", "peak_flops", "weight_bytes_per_s"), 1)
    profile = Profile(input_shapes={}, calls=[], kernels=[], **amounts).model_dump_json()
    with database.write() as session:
        link, parsed = (
            session.get_one(Link, link_id),
            steps.ParsedModel(b"m", plan, [], b"", {}, []),
        )
        link.kernel = link.name
        link.job.model = job_models.new_model(session, blobs.put(session, b"onnx"), parsed)
        files = {model_files.PROFILE: blobs.put(session, profile.encode())}
        job_models.set_files(session, link.job.model, job_models.SERVED, files)
    return "profiled"


class Things:
    """What exists on the server, as strategies."""

    def __init__(self, api, database):
        trial = measured_job(database)
        np.savez(samples := io.BytesIO(), A=np.ones((8, 8), "float32"))
        model = onnx_models.model("(float[n,4] x) => (float[n,4] y)", "y = Relu (x)")
        export = api.export("job")
        names = stock_files.WORKLOADS, stock_files.RECORDS, "result.json"
        self.export = [upload(api, (export / name).read_bytes()) for name in names]
        self.samples = upload(api, samples.getvalue())
        self.model = upload(api, model.SerializeToString())
        self.plugins = [upload(api, text) for text in (b"# nothing", b"raise OSError('\\0')")]
        self.uploads = [*self.export, self.samples, self.model, *self.plugins]
        self.ids = {
            "job_id": ["job"],
            "profiled": [profiled_job(api, database)],
            "trial_id": [trial],
            "workload_id": [1],
            "device_id": [1],
            "upload_id": [self.model, "0" * 64],
            "piece": [hashlib.sha256(PIECE).hexdigest()],
            "name": ["kernel", "matmul"],
            "token": [holder_of(api, "read").name],
        }
        api.http.post("/v1/jobs/job/cancel")
        self.round = api.get("/v1/jobs/job/round")
        self.dump = upload(api, api.http.get("/v1/dump").content)

    def loads(self):
        dumps = st.just(self.dump) | one_of(self.uploads)
        return st.fixed_dictionaries({"dump": dumps}, optional={"name": LABELS, "device": LABELS})

    def resumptions(self):
        return st.fixed_dictionaries({"trials": TRIALS}, optional={"seconds": SECONDS})

    def rounds(self):
        """A pack's results, with any one value changed, but for a trace's."""
        result = {"trial_id": 1, "outcome": "ok", "relative_error": 0, "absolute_error": 0}
        entrant = {"trace": [[], []], "measured": result | {"samples_s": [1]}, "binary": "AAAA"}
        race = {"placings": [{"measured": entrant["measured"], "latency_s": 1}]}
        task = {"subject": self.round["tasks"][0]["subject"], "default_rtol": 0, "race": race}
        task["entrants"] = [
            entrant,
            entrant | {"trace": [[["GetSBlock", [], ["C", "main"], ["b0"]]], []]},
        ]
        whole = {name: self.round[name] for name in ("job_name", "spec", "class_name", "hardware")}
        whole |= {"format": "tunefleet round 1", "host": "h", "device": "d", "cores": [0]}
        return with_a_change(whole | {"tasks": [task]})

    def plugin_fields(self):
        return {
            "plugins": st.lists(one_of([*self.plugins, self.plugins[0], self.model]), max_size=2),
            "plugin_names": st.dictionaries(one_of(self.plugins), LABELS),
        }

    def jobs(self):
        """Valid by the description, and at its limits."""
        sources = [
            matmul(8, 8, 8),
            matmul(8, 8, 8, inputs=self.samples, constants=["B"]),
            matmul(1, 1, 2**30 - 1),
            {"tvmscript": kernels.plain_matmul(8, 8, 8)},
            {"onnx": self.model, "dims": {"n": [2]}},
            *map(read_operator, kernels.SMALL_OPERATORS.values()),
        ]
        extras = {"name": LABELS, "filename": LABELS, "trials": TRIALS}
        extras["weight"] = one_of([5e-324, 1e12])
        odd = st.one_of(
            st.just({}),
            st.just({}),
            st.builds(dict, traces=TRACES),
            st.builds(dict, inputs=one_of(self.uploads)),
            st.builds(dict, input_ranges=st.builds(dict, A=st.tuples(st.just(-1.7e308), AMOUNTS))),
            st.builds(dict, dims=st.builds(dict, n=one_of([[2**31 - 1], [1] * 2000]))),
        )
        workloads = st.builds(
            lambda *parts: {name: value for part in parts for name, value in part.items()},
            one_of(sources) | odd_operators(),
            st.fixed_dictionaries({}, optional=extras),
            odd,
        )
        fields = {"name": LABELS, "trials": TRIALS, "batch_size": TRIALS, "priority": PRIORITIES}
        fields |= dict.fromkeys(["seconds", "build_timeout_s", "run_timeout_s"], SECONDS)
        fields |= dict.fromkeys(["reuse", "search", "flush_cache"], st.booleans())
        fields |= {"seed": one_of([0, 2**63 - 1]), **self.plugin_fields()}
        fields["tolerance"] = st.builds(dict, rtol=AMOUNTS, atol=AMOUNTS)
        lists = st.lists(workloads, min_size=1, max_size=2) | workloads.map(lambda w: [w] * 30)
        return st.fixed_dictionaries({"workloads": lists}, optional=fields)

    def imports(self):
        anything = one_of(self.uploads)
        workloads, records, result = (st.just(own) | anything for own in self.export)
        fields = {"result": result, "inputs": st.lists(anything, max_size=2), "best": TRIALS}
        fields |= {"name": LABELS, "priority": PRIORITIES, **self.plugin_fields()}
        files = st.just(self.export[:2]) | st.tuples(workloads, records)
        return st.builds(
            lambda pair, others: {"workloads": pair[0], "records": pair[1], **others},
            files,
            st.fixed_dictionaries({}, optional=fields),
        )


@st.composite
def with_a_change(draw, whole):
    part = whole = json.loads(json.dumps(whole))
    while draw(one_of([False, *[True] * 5])):
        key = draw(
            one_of(sorted(part.keys() - {"trace"}) if isinstance(part, dict) else range(len(part)))
        )
        if not (isinstance(part[key], dict | list) and part[key]):
            part[key] = draw(VALUES)
            break
        part = part[key]
    with suppress(ValueError):
        return Results.model_validate_json(json.dumps(whole)).sealed().model_dump(mode="json")
    return whole


@st.composite
def odd_operators(draw):
    workload = read_operator(kernels.SMALL_OPERATORS[draw(one_of(list(catalog.OPERATORS)))])
    workload["params"][draw(one_of(list(workload["params"])))] = draw(VALUES)
    return workload


def order_of(operation):
    """What removes things comes last, so that the others find them."""
    removes = operation.method == "delete" or operation.path.endswith(("prune", "withdraw"))
    return removes, operation.method == "get"


def try_operation(api, operation, things, answers):
    bodies = {"POST /v1/jobs": things.jobs, "POST /v1/imports": things.imports}
    bodies |= {"POST /v1/rounds": things.rounds, "POST /v1/loads": things.loads}
    bodies["POST /v1/jobs/{job_id}/resume"] = things.resumptions
    deep = bodies[operation.label]() if operation.label in bodies else None
    cases = st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in modes(operation)))

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES * BODIES.get(operation.label, 1),
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(cases, st.data())
    def check(case, data):
        # The simplest example, which comes first, is the one with real things.
        if data.draw(one_of([True, True, True, False])):
            for name in case.path_parameters or ():
                known = things.ids["token" if "tokens" in operation.path else name]
                known = things.ids["profiled"] + known if "profile" in operation.path else known
                # By a number, since the lists grow, and Hypothesis expects the same choices.
                case.path_parameters[name] = known[data.draw(st.integers(0, 999)) % len(known)]
            if deep is not None:
                parts = {"body": data.draw(deep), "path_parameters": case.path_parameters}
                case = operation.Case(**parts, media_type="application/json")
            if "piece" in (case.path_parameters or ()):
                case.body = PIECE
        response = case.call(headers={"Authorization": f"Bearer {api.token}"}, timeout=300)
        answers[operation.label, response.status_code] += 1
        case.validate_response(response, checks=CHECKS)
        if deep is not None and response.status_code == 201:
            answer = json.loads(response.content)
            for job_id in answer["jobs"] if "jobs" in answer else [answer["id"]]:
                things.ids["job_id"].append(job_id)
                # Or its stream would never end.
                assert api.http.post(f"/v1/jobs/{job_id}/cancel").status_code == 200

    check()


def modes(operation):
    takes_something = operation.query or operation.body
    return list(GenerationMode) if takes_something else [GenerationMode.POSITIVE]


@pytest.mark.slow
def test_no_request_makes_the_server_fail(api, database, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    things, answers = Things(api, database), Counter()
    schema = schemathesis.openapi.from_url(f"{api.url}/openapi.json")
    operations = sorted((each.ok() for each in schema.get_all_operations()), key=order_of)

    for operation in operations:
        try_operation(api, operation, things, answers)

    print(f"{answers.total()} requests:", *sorted(answers.items()), sep="\n")
    succeeded = {label for label, status in answers if status < 300}
    assert {operation.label for operation in operations} - succeeded == set()
