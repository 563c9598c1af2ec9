"""A command whose output or folder cannot be written loses no work."""

import os
import re
import resource
import shlex
import subprocess

from tests.support.program import TUNEFLEET


def tune(site, out, *flags, **options):
    command = [TUNEFLEET, "tune", "softmax:m=11,n=13", "--trials", "1", "--out", out, *flags]
    return subprocess.run(command, cwd=site.folder, env=site.environment, timeout=300, **options)


def test_files_are_written_when_nobody_reads_the_output(cluster):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:  # noqa: PTH123
        assert tune(cluster.site, "unread", stdout=closed, stderr=closed).returncode == 0

    assert (cluster.site.folder / "unread" / "softmax.so").exists()


def test_output_that_cannot_be_stored_is_an_error_after_the_files_are_written(cluster):
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = tune(cluster.site, "unsaid", "--json", stdout=full, stderr=subprocess.PIPE)

    assert (done.returncode, b"output was lost (No space" in done.stderr) == (1, True)
    assert (cluster.site.folder / "unsaid" / "softmax.so").exists()


def test_a_full_folder_is_left_empty_and_the_advised_command_works(cluster):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    flags = "--server", cluster.url
    done = tune(
        cluster.site, "full", *flags, preexec_fn=limit_files, capture_output=True, text=True
    )

    assert (done.returncode, list((cluster.site.folder / "full").iterdir())) == (1, [])
    _, *advised = shlex.split(re.search(r"`(.*)`", done.stderr)[1])
    cluster.site.run(*advised, TUNEFLEET_HOME="elsewhere", TUNEFLEET_TOKEN=cluster.token)
    assert (cluster.site.folder / "DIR" / "softmax.so").exists()
