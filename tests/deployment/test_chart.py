"""The Helm chart, as rendered."""

from base64 import b64decode

import pytest
from sqlalchemy import text

import tunefleet
from tests.support import rows
from tests.support.deployment import (
    CHART,
    CPU_POOL,
    EVERYTHING,
    EXTERNAL,
    GPU_POOL,
    helm,
    parse_command,
    pod_templates,
    render,
)
from tunefleet.local import stack_secrets
from tunefleet.service.settings import load_settings
from tunefleet_db import schema
from tunefleet_db.engine import Database
from tunefleet_db.queries import fleet, jobs
from tunefleet_db.tables import Link
from tunefleet_scheduler.api import backlog


@pytest.fixture(scope="module")
def chart():
    return render(EVERYTHING)


def containers(template):
    return [*template["spec"].get("initContainers", ()), *template["spec"]["containers"]]


def selects(selector, template):
    return selector.items() <= template["metadata"]["labels"].items()


def secret_references(objects):
    variables = (
        v for t in pod_templates(objects).values() for c in containers(t) for v in c["env"]
    )
    found = (variable.get("valueFrom", {}).get("secretKeyRef") for variable in variables)
    return {(reference["name"], reference["key"]) for reference in found if reference}


@pytest.mark.parametrize("values", [None, EVERYTHING, EXTERNAL])
def test_it_lints(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


def test_by_default_it_is_a_whole_cluster_of_this_release():
    pods = pod_templates(render())

    assert pods.keys() == {
        "api",
        "scheduler",
        "build",
        "measure-cpu",
        "flower",
        "postgres",
        "redis",
    }
    assert containers(pods["api"])[0]["image"].endswith(f":{tunefleet.__version__}")


def test_the_program_takes_every_command_and_setting(chart, monkeypatch):
    ours = [c for t in pod_templates(chart).values() for c in containers(t) if "command" in c]
    for container in ours:
        parse_command(container["command"])
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], variable.get("value", "from-the-cluster"))

    assert len(ours) == 7
    assert load_settings().lease_s == 30


def test_a_pool_has_whole_cores_of_its_own_and_a_gpu_if_it_asks(chart):
    cpu, gpu = (pod_templates(chart)[f"measure-{name}"]["spec"] for name in ("zen", "h100"))

    for pod, size in (
        (cpu, {"cpu": "8", "memory": "8Gi"}),
        (gpu, {"cpu": "2", "memory": "16Gi", "nvidia.com/gpu": 1}),
    ):
        assert pod["containers"][0]["resources"] == {"requests": size, "limits": size}
    assert [gpu[key] for key in ("nodeSelector", "tolerations")] == [
        GPU_POOL["nodeSelector"],
        GPU_POOL["tolerations"],
    ]
    assert gpu["containers"][0]["image"] == GPU_POOL["image"]
    options = parse_command(gpu["containers"][0]["command"])
    assert (options["device"], options["device_class"]) == ("cuda:0", "cuda-h100")


def test_the_migration_declares_every_pool_and_is_no_hook(chart):
    (migration,) = pod_templates(chart)["api"]["spec"]["initContainers"]

    assert list(parse_command(migration["command"])["declare"]) == [
        "cpu:cpu-zen-8c",
        "cuda:cuda-h100",
    ]
    assert not any("helm.sh/hook" in o["metadata"].get("annotations", {}) for o in chart.values())


def test_every_pod_is_restricted_probed_and_without_service_links(chart):
    for template in pod_templates(chart).values():
        pod = template["spec"]
        assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
        assert pod["securityContext"]["runAsNonRoot"]
        for container in containers(template):
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
        probes = [probe for key, probe in pod["containers"][0].items() if key.endswith("Probe")]
        assert probes
        assert all(p["exec"]["command"][0] in ("sh", "pg_isready") for p in probes if "exec" in p)


def test_secrets_are_random_and_only_ever_referred_to(chart):
    generated = chart["Secret", "secrets"]["data"]
    others = str([o for (kind, _), o in chart.items() if kind != "Secret"])

    assert secret_references(chart) == {("tunefleet-secrets", key) for key in generated}
    assert not set(generated.values()) & set(render()["Secret", "secrets"]["data"].values())
    assert not any(b64decode(value).decode() in others for value in generated.values())
    assert b64decode(generated["postgres-password"]) in b64decode(generated["database-url"])


def test_with_the_pooler_the_services_go_through_it_and_keda_does_not():
    objects = render(EVERYTHING | {"pgbouncer": {"enabled": True}})

    secrets = {k: b64decode(v).decode() for k, v in objects["Secret", "secrets"]["data"].items()}
    (for_keda,) = objects["TriggerAuthentication", "database"]["spec"]["secretTargetRef"]
    assert "@tunefleet-pgbouncer." in secrets["database-url"]
    assert "@tunefleet-postgres." in secrets[for_keda["key"]]
    assert secrets["pgbouncer-users"] == f'"tunefleet" "{secrets["postgres-password"]}"\n'
    tested = stack_secrets.pooler_settings("host=tunefleet-postgres", "/etc/pooler/users.txt")
    assert objects["ConfigMap", "pgbouncer"]["data"]["pgbouncer.ini"].strip() == tested
    assert objects["NetworkPolicy", "pgbouncer"]["spec"]["ingress"][0]["from"]


def test_existing_secrets_replace_the_built_in_servers():
    objects = render(EXTERNAL)

    assert not {name for _, name in objects} & {"postgres", "redis", "secrets"}
    assert secret_references(objects) == {
        ("my-postgres", "database-url"),
        ("my-redis", "broker-url"),
        ("my-admintoken", "admin-token"),
    }


def test_the_services_that_handle_files_get_the_blob_store():
    url = "s3://blobs/tuning?endpoint=http://store:8333&region=here"
    objects = render({"blobStore": {"url": url, "existingSecret": "my-store"}})

    given = {
        container["name"]: {
            v["name"]: v.get("value") for v in container["env"] if "BLOB" in v["name"]
        }
        for template in pod_templates(objects).values()
        for container in containers(template)
    }
    keys = {"TUNEFLEET_BLOB_ACCESS_KEY": None, "TUNEFLEET_BLOB_SECRET_KEY": None}
    assert {name: each for name, each in given.items() if each} == {
        name: {"TUNEFLEET_BLOB_URL": url, **keys}
        for name in ("api", "scheduler", "build", "measure-cpu")
    }
    assert {key for name, key in secret_references(objects) if name == "my-store"} == {
        "blob-access-key",
        "blob-secret-key",
    }


def test_each_service_reaches_one_workload_on_a_port_that_it_has(chart):
    services = {name: o["spec"] for (kind, name), o in chart.items() if kind == "Service"}
    for service in services.values():
        (target,) = (t for t in pod_templates(chart).values() if selects(service["selector"], t))
        assert containers(target)[-1]["ports"][0]["containerPort"] == service["ports"][0]["port"]

    rules = chart["Ingress", "web"]["spec"]["rules"]
    backends = {r["host"]: r["http"]["paths"][0]["backend"]["service"] for r in rules}
    assert backends["tune.example.com"] == {"name": "tunefleet-api", "port": {"name": "api"}}
    (endpoint,) = chart["ServiceMonitor", "api"]["spec"]["endpoints"]
    assert endpoint["port"] == services["api"]["ports"][0]["name"]
    assert endpoint["authorization"]["credentials"]["key"] == "admin-token"


def test_only_the_api_and_flower_are_open_to_other_pods(chart):
    policies = [o["spec"] for (kind, _), o in chart.items() if kind == "NetworkPolicy"]
    open_to_all, reachable = set(), set()
    for name, template in pod_templates(chart).items():
        applying = [p for p in policies if selects(p["podSelector"]["matchLabels"], template)]
        rules = [rule for policy in applying for rule in policy.get("ingress", ())]
        reachable |= {name} if rules else set()
        open_to_all |= {name} if not applying or any("from" not in r for r in rules) else set()

    assert (open_to_all, reachable - open_to_all) == ({"api", "flower"}, {"postgres", "redis"})
    assert "keda" in str(chart["NetworkPolicy", "postgres"]["spec"]["ingress"][0]["from"])


def test_keda_scales_on_the_same_backlog_as_the_metric(postgres):
    pools = [CPU_POOL | {"deviceClass": rows.CLASS}, GPU_POOL]
    objects = render({"keda": {"enabled": True}, "measurePools": pools})
    database = Database(postgres.create_database("keda"), pooled=False)
    schema.migrate(database)
    rows.add_job(database, "by seconds", seconds=60)
    rows.add_job(database, "begun", trial_budget=100, trials_reserved=40)
    rows.add_job(database, "racing", trial_budget=8, trials_reserved=8)
    rows.add_job(database, "ended", trial_budget=1000)
    restricted = rows.add_job(database, "for an isa", "softmax:m=8,n=8", trial_budget=7)

    with database.write() as session:
        fleet.add_if_restricted(session, name := f"{rows.CLASS}@x86-64")
        session.get_one(Link, restricted).task.class_name = name
        jobs.cancel(session, "ended")
        wanted = sum(map(backlog.trials_wanted, jobs.active(session, None)))
        backlogs = {
            name: session.scalar(text(o["spec"]["triggers"][0]["metadata"]["query"]))
            for (kind, name), o in objects.items()
            if kind == "ScaledObject"
        }

    assert wanted == 256 + 60 + 1 + 7
    assert backlogs == {"build": wanted, "measure-zen": wanted, "measure-h100": 0}
    assert not any("replicas" in objects["Deployment", name]["spec"] for name in backlogs)
    assert objects["ScaledObject", "measure-h100"]["spec"]["minReplicaCount"] == 0


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"shceduler": {"replicas": 2}}, "shceduler"),
        ({"measurePools": [CPU_POOL | {"cores": 1.5}]}, "cores"),
        ({"measurePools": [CPU_POOL | {"deviceClass": "x'; DROP TABLE jobs"}]}, "deviceClass"),
        ({"measurePools": [CPU_POOL, CPU_POOL]}, "two measurePools are named zen"),
        ({"settings": {"TUNEFLEET_LOGLEVEL": "DEBUG"}}, "TUNEFLEET_LOGLEVEL"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"blobStore": {"url": "s3://blobs"}}, "blobStore.existingSecret"),
        ({"blobStore": {"url": "/tmp/blobs", "existingSecret": "keys"}}, "blobStore"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    assert named in helm("template", "tunefleet", CHART, values=values, status=1)
