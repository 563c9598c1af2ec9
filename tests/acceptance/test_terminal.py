"""The command line as a person sees it: in a terminal, with Ctrl-C, help and completion."""

import re
import shlex

import pexpect
import pytest

from tests.support.program import TUNEFLEET, Cluster, matmul
from tunefleet.cli.help import EXAMPLES, with_help
from tunefleet.cli.main import app


def in_terminal(site, *arguments):
    environment = site.environment | {"TERM": "xterm-256color"}
    return pexpect.spawn(
        TUNEFLEET, list(arguments), 120, cwd=site.folder, env=environment, encoding="utf-8"
    )


def test_ctrl_c_detaches_and_watch_attaches_again(cluster):
    with in_terminal(cluster.site, "tune", "matmul:m=71,n=72,k=73", "--seconds", "3000") as tune:
        tune.expect(r"\d+ min left.*task.*trials.*best.*speed-up.*GFLOP/s")
        tune.sendintr()
        tune.expect(r"`tunefleet watch (\w+)`, or stop it with `tunefleet cancel \1`")
        job_id = tune.match[1]
        tune.expect(pexpect.EOF)
    assert (tune.exitstatus, cluster.job(job_id)["state"]) == (130, "running")

    with in_terminal(cluster.site, "watch", job_id) as watch:
        watch.expect("min left")
        cluster.http.post(f"/v1/jobs/{job_id}/cancel")
        watch.expect("cancelled")
        watch.expect(pexpect.EOF)
    assert watch.exitstatus == 1


def test_in_a_pipe_progress_is_plain_lines_and_tvms_warnings_stay_out(cluster):
    warning = 'import tvm\ntvm.target.Target("cuda")\n'
    (cluster.site.folder / "noisy.py").write_text(warning)
    job_id = cluster.submit(matmul(31, 32, 33), trials=8)

    watched = cluster.site.run("watch", job_id)
    tuned = cluster.site.run("tune", "softmax:m=9,n=9", "--trials", 1, "--plugin", "noisy.py")

    for line in (watched.stderr + tuned.stderr).splitlines():
        assert re.fullmatch(r"Job \w+ \(\w+:[\w=,]+\) (queued|running): [ -~]+", line)
    assert "succeeded: 8 trials" in watched.stdout
    assert "Unable to detect CUDA" not in tuned.stdout + cluster.process.log.read_text()
    (record,) = cluster.site.json("records", "matmul", "31x33")["items"]
    assert record["id"] == cluster.job(job_id)["tasks"][0]["best_trial"]


def test_the_shell_completes_commands_flags_operators_and_jobs(cluster):
    def completed(line):
        words = {"COMP_WORDS": f"tunefleet {line}", "COMP_CWORD": str(len(line.split()))}
        return cluster.site.run(_TUNEFLEET_COMPLETE="complete_bash", **words).stdout.split()

    job_id = cluster.tune(matmul(2, 3, 4), trials=1)["id"]

    assert completed("wa") == ["watch"]
    assert completed("tune --sec") == ["--seconds"]
    assert completed("tune conv") == ["conv2d:"]
    assert completed(f"status {job_id[:6]}") == [job_id]


def test_a_sign_in_link_is_made_only_for_the_homes_own_cluster(cluster):
    address, _, ticket = cluster.site.run("dashboard").stdout.strip().partition("/#sign-in=")
    refused = cluster.site.run("dashboard", "--server", "http://127.0.0.1:1", status=2)

    assert (address, refused.stdout) == (cluster.url, "")
    assert ticket != cluster.token
    assert Cluster(cluster.url, ticket, cluster.site).get("/v1/cluster")["version"]


def commands_under(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


@pytest.mark.parametrize(("name", "command"), dict(commands_under(with_help(app))).items())
def test_each_command_has_examples_that_it_accepts(name, command):
    assert EXAMPLES[name]
    for example in EXAMPLES[name]:
        assert f"tunefleet {example}" in command.epilog
        command.make_context(name, shlex.split(example.removeprefix(name)))
