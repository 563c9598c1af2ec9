"""What import-linter cannot see: modules that are named in strings, and imports on first use."""

import ast
import importlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tunefleet.protocol import queues

ROOT = Path(__file__).parents[2]
SOURCES = [
    p
    for top in ("tunefleet", "db", "runtime", "scheduler", "workers")
    for p in (ROOT / top).rglob("*.py")
]
MODULE = re.compile(r"(?<![\w./`-])(tunefleet(?:_db|_scheduler|_workers)?(?:\.[a-z_]+)+)(?![\w.`])")
NOT_MODULES = {queues.BUILD_TASK, queues.MEASURE_TASK, "tunefleet.db"}


def test_every_module_that_a_string_names_exists():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    named = {name for text in texts for name in MODULE.findall(text)} - NOT_MODULES

    assert len(named) > 25
    assert [name for name in named if importlib.util.find_spec(name) is None] == []


@pytest.mark.parametrize(
    "module",
    ["tunefleet.protocol.steps", "tunefleet.search.messages", "tunefleet_workers.measure.messages"],
)
def test_every_step_names_a_function(module):
    steps = [
        v for v in vars(importlib.import_module(module)).values() if type(v).__name__ == "Step"
    ]

    assert steps
    for step in steps:
        assert callable(getattr(importlib.import_module(step.module), step.function))


def test_the_command_line_and_the_client_start_without_the_slow_libraries():
    code = "import sys, tunefleet.cli.main; tunefleet.Client, tunefleet.Plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"tvm", "numpy", "celery", "sqlalchemy"} & set(loaded)
