"""Takes a release from git, and installs it with its own pins in an environment of its own."""

import io
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST = "1a50e0e"


@dataclass(frozen=True)
class Installed:
    python: Path
    examples: Path


def install(commit: str) -> Installed:
    """It is kept for the next run."""
    folder = ROOT / ".venv" / "releases" / commit
    source, programs, done = folder / "source", folder / "venv" / "bin", folder / "installed"
    if not done.exists():
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        pip = [str(programs / "pip"), "install", "--quiet", "--constraint", "constraints.txt", "."]
        subprocess.run(pip, cwd=source, check=True)
        done.touch()
    return Installed(programs / "python", source / "examples")
