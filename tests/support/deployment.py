"""Renders the Helm chart, and checks commands against the program's own parser."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import typer
import yaml

from tunefleet.cli.main import app

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"

GPU_POOL = {
    "name": "h100",
    "kind": "cuda",
    "deviceClass": "cuda-h100",
    "image": "registry.example.com/tunefleet:cuda",
    "replicas": 0,
    "maxReplicas": 8,
    "cores": 2,
    "memory": "16Gi",
    "nodeSelector": {"nvidia.com/gpu.product": "H100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
}
CPU_POOL = {
    "name": "zen",
    "kind": "cpu",
    "deviceClass": "cpu-zen-8c",
    "replicas": 2,
    "cores": 8,
    "memory": "8Gi",
}
EVERYTHING = {
    "image": {"pullSecrets": ["registry"]},
    "settings": {"TUNEFLEET_LOG_LEVEL": "DEBUG", "TUNEFLEET_LEASE_S": 30},
    "scheduler": {"replicas": 2},
    "measurePools": [CPU_POOL, GPU_POOL],
    "ingress": {
        "enabled": True,
        "className": "web",
        "host": "tune.example.com",
        "flowerHost": "flower.example.com",
        "tlsSecret": "tls",
    },
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "keda": {"enabled": True},
}
EXTERNAL = {
    name: {"existingSecret": f"my-{name.lower()}"} for name in ("postgres", "redis", "adminToken")
}


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:{ROOT / '.venv/tools/bin'}")
    assert found, f"{name} is not installed; run tests/install-services"
    return found


def helm(*arguments, values=None, status=0):
    command = [program("helm"), *map(str, arguments), *(["--values", "-"] if values else [])]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def render(values=None, release="tunefleet"):
    """The objects, by kind and name."""
    text = helm("template", release, CHART, "--namespace", "tuning", values=values)
    objects = list(filter(None, yaml.safe_load_all(text)))
    named = {(o["kind"], o["metadata"]["name"].removeprefix("tunefleet-")): o for o in objects}
    assert len(named) == len(objects)
    return named


def pod_templates(objects):
    kinds = ("Deployment", "StatefulSet")
    return {name: o["spec"]["template"] for (kind, name), o in objects.items() if kind in kinds}


def parse_command(words):
    """Raises if the program would refuse this command line. It runs nothing."""
    program_name, *words = words
    assert program_name == "tunefleet"
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context(command.name, words).params
