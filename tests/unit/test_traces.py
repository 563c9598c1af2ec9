"""The trace codec, on generated schedules and generated JSON."""

import json
import random
from contextlib import suppress
from functools import cache

import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import kernels
from tunefleet.compiler import traces
from tunefleet.core.keys import content_key
from tunefleet.errors import BadInput
from tunefleet.protocol.spec import parse_job
from tunefleet.search.choices import Chooser
from tunefleet.search.cpu.space import DeviceSpace

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
FIELDS = st.lists(VALUES, max_size=2)
INSTRUCTIONS = st.lists(
    st.tuples(st.text(max_size=4), FIELDS, FIELDS, FIELDS).map(list), max_size=2
)
DECISIONS = st.lists(st.tuples(st.integers(-1, 2), VALUES).map(list), max_size=1)


@cache
def module_and_space(operator):
    module = kernels.module_of(kernels.parse_operator(operator))
    return module, DeviceSpace(module, kernels.HARDWARE)


def through_json(trace):
    return json.loads(json.dumps(trace, allow_nan=False))


@settings(max_examples=30)
@given(st.sampled_from(list(kernels.SMALL_OPERATORS.values())), st.integers(0, 2**32))
def test_a_replayed_trace_gives_the_same_function_and_the_same_key(operator, seed):
    module, space = module_and_space(operator)
    schedule = space.schedule(space.candidate(Chooser(random.Random(seed))))
    trace = traces.encode(schedule.trace)

    replayed = traces.replay(module, through_json(trace))

    assert tvm_ffi.structural_equal(replayed.mod, schedule.mod)
    assert content_key(traces.encode(replayed.trace)) == content_key(trace)


@given(st.integers(-(2**31), 2**31 - 1) | TEXT)
def test_an_annotation_keeps_its_value(value):
    module, _ = module_and_space(kernels.SMALL_OPERATORS["matmul"])
    schedule = traces.replay(module, [[], []])
    schedule.annotate(schedule.get_sblock("C"), "note", value)

    replayed = traces.replay(module, through_json(traces.encode(schedule.trace)))

    assert replayed.get(replayed.get_sblock("C")).annotations["note"] == value


@given(INSTRUCTIONS, DECISIONS)
def test_a_users_trace_is_refused_or_stored_unchanged(instructions, decisions):
    trace = [instructions, decisions]
    with suppress(BadInput):
        spec = parse_job({"workloads": [{"tvmscript": "unused", "traces": [trace]}]})
        (stored,) = spec.model_dump(mode="json")["workloads"][0]["traces"]
        assert content_key(through_json(stored)) == content_key(trace)
