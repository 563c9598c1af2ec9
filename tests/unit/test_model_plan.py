"""The choice among implementations, against trying every combination."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunefleet.core.model_choice import choose
from tunefleet.core.model_plan import Implementation, Plan, Site

LAYOUTS = ("plain", "channels_last")


@st.composite
def timed_plans(draw):
    """Tensor 0 is the input, and site n writes tensor n + 1."""
    sites, count = [], draw(st.integers(1, 5))
    layouts = st.sampled_from(LAYOUTS)
    for n in range(count):
        inputs = draw(st.lists(st.integers(0, n), min_size=1, max_size=2, unique=True))
        implementations = [
            Implementation(
                kernel=f"{n}.{k}", reads=[draw(layouts) for _ in inputs], writes=draw(layouts)
            )
            for k in range(draw(st.integers(1, 3)))
        ]
        plain = n == count - 1 or draw(st.booleans())
        sites.append(
            Site(inputs=inputs, output=n + 1, implementations=implementations, needed_plain=plain)
        )
    changes = {t: {layout: f"{t} to {layout}" for layout in LAYOUTS} for t in range(count + 1)}
    names = [one.kernel for site in sites for one in site.implementations]
    names += [name for each in changes.values() for name in each.values()]
    plan = Plan(sites=sites, layout_changes=changes, other_calls={}, guessed_s={})
    return plan, {name: draw(st.integers(1, 20)) for name in names}


def time_of(plan, seconds, chosen):
    written, wanted = {(0, "plain")}, set()
    for site, one in zip(plan.sites, chosen, strict=True):
        written.add((site.output, one.writes))
        wanted.update(zip(site.inputs, one.reads, strict=True))
        wanted.update([(site.output, "plain")] * site.needed_plain)
    changes = [plan.layout_changes[tensor][layout] for tensor, layout in wanted - written]
    return sum(seconds[name] for name in [*changes, *(one.kernel for one in chosen)])


@given(timed_plans())
def test_the_choice_is_the_fastest_once_layout_changes_are_counted(case):
    plan, seconds = case

    choice = choose(plan, seconds)

    every = itertools.product(*(site.implementations for site in plan.sites))
    chosen = [s.implementations[n] for s, n in zip(plan.sites, choice.implementations, strict=True)]
    assert time_of(plan, seconds, chosen) == min(time_of(plan, seconds, each) for each in every)
    assert sum(seconds[name] * calls for name, calls in choice.calls.items()) == choice.seconds


@pytest.mark.parametrize(
    ("measured_s", "winograd", "expected"),
    [({}, True, "winograd"), ({"direct": 5}, True, "direct"), ({"winograd": 1}, False, "direct")],
)
def test_a_guess_counts_only_where_nothing_is_measured(measured_s, winograd, expected):
    implementations = [
        Implementation(kernel=name, reads=["plain"], writes="plain", winograd_tile=tile)
        for name, tile in (("direct", 0), ("winograd", 4))
    ]
    plan = Plan(
        sites=[Site(inputs=[0], output=1, implementations=implementations)],
        layout_changes={},
        other_calls={},
        guessed_s={"direct": 2, "winograd": 1},
    )

    assert choose(plan, measured_s, () if winograd else plan.winograd_kernels).calls == {
        expected: 1
    }
