"""`human_limit`: the approval that nobody will ever give."""

import threading

import pytest

from stallwatch import StallError, waiting_for_human
from stallwatch.adapter import Pause
from support import line_with


def test_by_default_a_person_may_take_any_time(simulate):
    with (dog := simulate(stall_after=10)).run("refund"), waiting_for_human():
        dog.advance(100_000, tick=1000)
    assert dog.opened == []


def test_each_wait_has_the_whole_limit_and_one_past_it_is_reported_once(simulate):
    dog = simulate(stall_after=10, human_limit="1h")
    with dog.run("refund") as run, run.step("approve"):
        for _ in range(3):
            with waiting_for_human():
                dog.advance(3500, tick=100)
        assert dog.opened == []
        with waiting_for_human():
            dog.advance(7200, tick=100)
            assert dog.resolved == []
        dog.advance(1)
        [incident] = dog.resolved
    assert incident.summary == 'Stalled: in "refund", approve has waited 1h 00m for a person'
    assert len(dog.opened) == 1


@pytest.mark.parametrize("policy", ["abort", "retry"])
def test_a_policy_ends_the_run_and_never_asks_twice(watch, policy):
    asked = []

    @Pause(human=True)
    def ask():
        asked.append(1)
        threading.Event().wait()  # asks

    dog = watch(human_limit=0.3, on_stall=policy)
    with pytest.raises(StallError) as stopped, dog.run("refund") as run:
        run.step("approve").call(ask)
    [culprit] = stopped.value.incident.culprits
    assert (culprit.path, asked) == (["refund", "approve"], [1])
    assert culprit.where.endswith(line_with("asks", __file__))
