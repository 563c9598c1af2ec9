import json
import logging

from tunefleet.service import logs

FORGED = 'bad\n2026-01-01 ERROR api: "forged"'


def line(as_json, message):
    record = logging.LogRecord("name", logging.WARNING, "", 0, "%s", (message,), None)
    return logs.Formatter("build", as_json).format(record)


def test_fields_nest_and_end_with_their_scope():
    with logs.about(job="abc"):
        with logs.about(trial=7):
            logs.add(outcome="ok")
            inner = json.loads(line(True, FORGED))
        outer = json.loads(line(True, "later"))

    assert inner.items() >= {"job": "abc", "trial": 7, "outcome": "ok", "message": FORGED}.items()
    assert outer.keys() == {"time", "level", "service", "message", "job"}


def test_a_users_text_stays_on_its_line_in_a_terminal():
    with logs.about(job=FORGED):
        text = line(False, FORGED)

    assert text.endswith(f"WARNING build: {json.dumps(FORGED)} job={json.dumps(FORGED)}")
