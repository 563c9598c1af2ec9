"""`make test-kubernetes`: a real API server takes the chart. It has no nodes, so nothing runs."""

import json
import secrets
import ssl
import subprocess

import httpx
import pytest

from tests.support import servers
from tests.support.deployment import CHART, EVERYTHING, EXTERNAL, helm, program
from tests.support.waiting import wait_for

ADD_ONS = {
    "ScaledObject": "keda.sh/v1alpha1",
    "TriggerAuthentication": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
}


class Kubernetes:
    def __init__(self, http, kubeconfig):
        self.http, self._kubeconfig = http, kubeconfig

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def create(self, path, body, **query):
        response = self.http.post(path, json=body, params={"fieldValidation": "Strict", **query})
        assert response.status_code == 201, response.text
        return response.json()

    def add_namespace(self, name):
        """One that admits only restricted pods."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def helm(self, namespace, *arguments, values=None):
        return helm(*arguments, "--kubeconfig", self._kubeconfig, "-n", namespace, values=values)

    def admit_pods(self, namespace):
        """The pod that each workload would get, by its component."""
        pods = {}
        for kind in ("deployments", "statefulsets"):
            for workload in self.get(f"/apis/apps/v1/namespaces/{namespace}/{kind}")["items"]:
                pod = workload["spec"]["template"]
                pod["metadata"]["generateName"] = f"{workload['metadata']['name']}-"
                for claim in workload["spec"].get("volumeClaimTemplates", ()):
                    name = claim["metadata"]["name"]
                    volume = {"name": name, "persistentVolumeClaim": {"claimName": name}}
                    pod["spec"]["volumes"].append(volume)
                admitted = self.create(f"/api/v1/namespaces/{namespace}/pods", pod, dryRun="All")
                pods[pod["metadata"]["labels"]["app.kubernetes.io/component"]] = admitted
        return pods


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    clients, peers = (f"http://127.0.0.1:{servers.free_port()}" for _ in range(2))
    command = [
        program("etcd"),
        f"--data-dir={tmp_path_factory.mktemp('etcd')}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
    ]
    with servers.Server(command, lambda: httpx.get(f"{clients}/health", trust_env=False)):
        yield clients


@pytest.fixture(scope="module")
def kubernetes(etcd, tmp_path_factory):
    folder, port, token = tmp_path_factory.mktemp("api"), servers.free_port(), secrets.token_hex()
    key, certificate, url = folder / "key", folder / "certificate", f"https://127.0.0.1:{port}"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", *subject]
    subprocess.run([*openssl, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "clusters": [
            {"name": "c", "cluster": {"server": url, "certificate-authority": "certificate"}}
        ],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    command = [
        program("kube-apiserver"),
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={folder / 'tokens'}",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    http = httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=certificate),
        trust_env=False,
        timeout=60,
    )
    with http, servers.Server(command, lambda: http.get("/readyz").raise_for_status()):
        cluster = Kubernetes(http, folder / "kubeconfig")
        for kind, version in ADD_ONS.items():
            define_kind(cluster, kind, version)
        yield cluster


def define_kind(cluster, kind, api_version):
    """By name only, so the add-ons' own fields are not checked."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    wait_for(lambda: kind in cluster.http.get(f"/apis/{api_version}").text, kind)


def test_secrets_survive_an_upgrade_and_a_reinstall(kubernetes):
    def stored():
        return kubernetes.get("/api/v1/namespaces/upgraded/secrets/tunefleet-secrets")["data"]

    kubernetes.add_namespace("upgraded")
    assert "port-forward" in kubernetes.helm("upgraded", "install", "tunefleet", CHART)
    first = stored()
    assert kubernetes.admit_pods("upgraded")["measure-cpu"]["status"]["qosClass"] == "Guaranteed"

    kubernetes.helm("upgraded", "upgrade", "tunefleet", CHART, values=EVERYTHING)

    assert stored() == first
    pods = kubernetes.admit_pods("upgraded")
    pools = {name: pod["status"]["qosClass"] for name, pod in pods.items() if "measure" in name}
    assert pools == {"measure-zen": "Guaranteed", "measure-h100": "Guaranteed"}
    kubernetes.helm("upgraded", "uninstall", "tunefleet")
    kubernetes.helm("upgraded", "install", "tunefleet", CHART)
    assert stored() == first


def test_external_servers_and_the_longest_names_are_accepted(kubernetes):
    kubernetes.add_namespace("external")
    pool = EVERYTHING["measurePools"][0] | {"name": "x" * 15}

    values = EVERYTHING | EXTERNAL | {"measurePools": [pool]}
    kubernetes.helm("external", "install", f"2.{'r' * 51}", CHART, values=values)

    assert len(kubernetes.admit_pods("external")) == 5


def test_the_namespace_does_refuse_a_pod_that_is_not_restricted(kubernetes):
    kubernetes.add_namespace("control")
    pod = {"metadata": {"name": "plain"}, "spec": {"containers": [{"name": "c", "image": "i"}]}}

    assert (
        "violates PodSecurity"
        in kubernetes.http.post("/api/v1/namespaces/control/pods", json=pod).text
    )
