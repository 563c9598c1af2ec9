import subprocess

import pytest

from tunefleet.errors import BadInput
from tunefleet.local import stack_secrets
from tunefleet.protocol import access
from tunefleet.service.settings import load_settings


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_secrets_are_generated_once_and_differ_between_stacks(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        folder.mkdir()
        stack_secrets.create(folder)
    before = contents(first)
    (first / "redis.conf").unlink()

    stack_secrets.create(first)

    assert contents(first) == before
    assert not set(before.values()) & set(contents(second).values())


def test_settings_come_from_the_folder_unless_the_environment_has_them(tmp_path, monkeypatch):
    stack_secrets.create(tmp_path)
    monkeypatch.setenv("TUNEFLEET_SECRETS_DIR", str(tmp_path))
    monkeypatch.setenv("TUNEFLEET_ADMIN_TOKEN", "")
    stored = contents(tmp_path)

    assert stored["postgres_password"].strip() in load_settings().database
    assert load_settings().admin_token.get_secret_value() == stored["tunefleet_admin_token"].strip()
    monkeypatch.setenv("TUNEFLEET_ADMIN_TOKEN", "mine")
    assert load_settings().admin_token.get_secret_value() == "mine"
    monkeypatch.setenv("TUNEFLEET_SECRETS_DIR", str(tmp_path / "missing"))
    with pytest.raises(BadInput, match="TUNEFLEET_SECRETS_DIR"):
        load_settings()


def test_another_machine_is_told_of_the_store_in_words_that_a_shell_reads(site, tmp_path):
    stack_secrets.create(tmp_path)
    url = "s3://blobs?endpoint=http://store:8333&region=here"
    given = {"SECRETS_DIR": str(tmp_path), "BLOB_URL": url, "BLOB_SECRET_KEY": "it's $ecret"}

    shown = site.run("secrets", "show", "host", **{f"TUNEFLEET_{k}": v for k, v in given.items()})

    script = f'{shown.stdout}echo "$TUNEFLEET_BLOB_URL $TUNEFLEET_BLOB_SECRET_KEY"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{url} it's $ecret\n"


def test_a_sign_in_ticket_is_good_for_an_hour_and_for_one_cluster():
    ticket = access.new_ticket("admin token", now=1000)
    prolonged = ticket.replace("_4600_", "_9600_")

    assert access.is_valid_ticket(ticket, "admin token", now=4599)
    assert not access.is_valid_ticket(ticket, "admin token", now=4600)
    assert not access.is_valid_ticket(ticket, "another token", now=1000)
    assert prolonged != ticket and not access.is_valid_ticket(prolonged, "admin token", now=1000)
