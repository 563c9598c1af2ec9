"""Runs a pack as its host would."""

import os
import subprocess


def command_for(path, *arguments, **environment):
    """With nothing of this checkout or its Python in reach of the search paths."""
    bare = {"PATH": os.defpath, "TMPDIR": str(path.parent), "TUNEFLEET_LOCK_DIR": str(path.parent)}
    return {"args": ["sh", path, *map(str, arguments)], "env": bare | environment, "cwd": "/"}


def run_pack(path, *arguments, **environment):
    """Returns its status and its lines."""
    done = subprocess.run(
        **command_for(path, *arguments, **environment), capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not list(path.parent.glob("tmp.*"))
    return done.returncode, (done.stdout + done.stderr).splitlines()
