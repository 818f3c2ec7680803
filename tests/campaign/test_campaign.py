"""A short campaign of faults, and proof that its checks can fail."""

import sys

import pytest

from tests.campaign import unattended
from tests.campaign.breakages import BREAKAGES, NIGHT_BREAKAGES
from tests.campaign.checks import Violation
from tests.campaign.faults import FAULTS
from tests.campaign.ground import Ground
from tests.campaign.plans import Mix, Sweep
from tests.support import postgres
from tests.support.helpers import missing

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_promises_hold_through_every_kind_of_fault(database):
    if database == "postgres" and postgres.programs() is None:
        missing("PostgreSQL's server programs are not installed")
    with Ground(database) as ground:
        mix = Mix(sum(fault.weight for fault in FAULTS), seed=1)
        list(mix.run(ground, seed=1))
    assert len(mix.counts) == len(FAULTS) - (not ground.server) - (not ground.can_fill)
    assert mix.leaps


def test_runs_reach_their_end_with_nobody_resuming_them():
    with Ground("sqlite") as ground:
        list((nights := unattended.Nights(12)).run(ground, seed=1))
    assert nights.counts.keys() & set(unattended.KILLS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NIGHT_BREAKAGES)
def test_each_check_of_a_night_fails_when_the_code_is_broken(name):
    with Ground("sqlite") as ground, pytest.raises(Violation) as caught:
        list(unattended.Nights(1).run(ground, seed=1, breakage=name))
    assert caught.value.check == NIGHT_BREAKAGES[name].check


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if breakage.is_quick else pytest.mark.exhaustive)
        for name, breakage in BREAKAGES.items()
    ],
)
def test_each_check_fails_when_the_code_is_broken(name):
    breakage = BREAKAGES[name]
    sweep = Sweep(200, [fault for fault in FAULTS if fault.name == breakage.fault], breakage.at)
    with Ground("sqlite") as ground, pytest.raises(Violation) as caught:
        list(sweep.run(ground, seed=1, breakage=name))
    assert caught.value.check == breakage.check
