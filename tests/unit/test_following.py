"""A command that waits for a job is never left waiting in silence."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tunefleet.client import following
from tunefleet.client.attachment import Attachment
from tunefleet.errors import Unreachable
from tunefleet.local.home import Home, Running
from tunefleet.service.settings import Settings


def test_it_says_at_once_that_up_has_stopped_and_leaves_the_home_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "PATIENCE_S", 0)
    settings, said = Settings(home=tmp_path), []
    home, job = Home(settings), SimpleNamespace(id="abc", finished=False)

    with socket.socket() as closed, ExitStack() as up:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        up.enter_context(home.exclusive())
        home.announce(Running(url=url, token="t", database_url="", broker_url=""))
        with Attachment(settings, lambda _: pytest.fail("it started one"), said.append) as cluster:
            assert cluster.connection.url == url
            up.close()

            with pytest.raises(Unreachable, match="`tunefleet up`; job abc is kept"):
                following.follow(cluster, job, lambda _: None)

    assert ["has stopped" in line for line in said] == [True]
