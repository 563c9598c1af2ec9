"""Runs the commands of the README, the quickstart and the page for teams, in their order."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import onnx_models
from tests.support.program import EXAMPLES
from tests.support.servers import free_port

ROOT = EXAMPLES.parent

# Budgets are cut to a second, no gate hangs on a timing, services go into the background,
# and `make test` is not run within itself.
PRELUDE = r"""
set -euo pipefail
stop_services() { if [ -n "$services" ]; then kill -INT $services; wait; fi; services=; }
trap stop_services EXIT
services=
start() {
  local ready=$1 log=$(mktemp); shift
  "$(type -P tunefleet)" "$@" > "$log" 2>&1 &
  services="$services $!"
  until grep -q "$ready" "$log"; do kill -0 $! || { cat "$log"; exit 1; }; sleep 0.1; done
}
tunefleet() {
  case $1 in
    tune | submit) command tunefleet "$@" --seconds 1 ;;
    compare) command tunefleet "$@" --fail-slower 100000% ;;
    up) stop_services; start "Ctrl-C stops it" "$@" ;;
    worker) start "takes batches from" "$@" ;;
    *) command tunefleet "$@" ;;
  esac
}
make() {
  case $1 in
    demo) command make --file "$ROOT/Makefile" --assume-old .venv/.installed "$@" DEMO_SECONDS=1 ;;
    *) command make --dry-run --directory "$ROOT" "$@" ;;
  esac
}
"""


def script_of(page):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert {language for language, _ in blocks} <= {"sh", "python"}
    return "".join(
        text if kind == "sh" else f"python - <<'END'\n{text}END\n" for kind, text in blocks
    )


@pytest.mark.parametrize(
    ("page", "jobs"),
    [
        ("README.md", 3),
        pytest.param("docs/quickstart.md", 5, marks=pytest.mark.long),
        pytest.param("docs/teams.md", 4, marks=pytest.mark.long),
    ],
)
def test_every_command_works(page, jobs, site, postgres, redis_url):
    model = onnx_models.model(
        "(int64[b,s] input_ids) => (float[b,s,8] y)", "y = Gather (table, input_ids)", table=(50, 8)
    )
    (site.folder / "model.onnx").write_bytes(model.SerializeToString())
    (site.folder / "examples").symlink_to(EXAMPLES)
    (site.folder / ".venv").symlink_to(sys.prefix)
    script, port = script_of(ROOT / page), str(free_port())
    for placeholder, value in {
        "postgresql://USER:PASSWORD@HOST/tunefleet": postgres.create_database(f"manual{jobs}"),
        "redis://HOST:6379/0": f"{redis_url}/9",
        "127.0.0.1:8000": f"127.0.0.1:{port}",
        '"seconds": 40': '"seconds": 1',
    }.items():
        script = script.replace(placeholder, value)
    settings = {
        "TUNEFLEET_PORT": port,
        "TUNEFLEET_FLOWER_PORT": "0",
        "ROOT": str(ROOT),
    }
    settings |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "NO_PROXY": "*"}

    done = subprocess.run(
        ["bash", "-c", PRELUDE + script],
        cwd=site.folder,
        env=site.environment | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" succeeded: ") == jobs, done.stdout


def test_links_lead_to_files_and_headings_that_exist():
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"
