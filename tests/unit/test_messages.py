"""A trace must reach its builder as it was written."""

import pytest
from kombu import serialization

from tunefleet.formats import fast_json
from tunefleet.service.broker import create_app


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    "value",
    [
        {"__type__": "decimal", "__value__": "1"},
        [2**70, -(2**63), 1e-7, 0.1 + 0.2, 1.0, True, None],
        'é\0"\\',
        "\ud800",
        nested(300),
    ],
    ids=["kombus marker", "numbers", "escapes", "half a pair", "deep"],
)
def test_awkward_values_cross_the_broker_unchanged(value, tmp_path):
    app = create_app(f"file://{tmp_path}")

    content_type, encoding, body = serialization.dumps([value], app.conf.task_serializer)

    assert content_type == "application/json"
    assert repr(serialization.loads(body.encode(), content_type, encoding)) == repr([value])


def test_what_is_not_json_is_refused():
    with pytest.raises(ValueError, match="Expecting"):
        fast_json.loads("[1,")
