"""The short form: every fault once, in a seeded order."""

import pytest

from tests.chaos.faults import FAULTS, strike
from tests.chaos.glitches import GLITCHES
from tests.chaos.rig import running


@pytest.mark.long
def test_jobs_end_with_their_exact_budgets_whatever_dies(tmp_path):
    with running(tmp_path, seed=0) as rig:
        strike(rig, [[*GLITCHES], *([n] for n in rig.rng.sample(list(FAULTS), len(FAULTS)))])
