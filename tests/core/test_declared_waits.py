import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stallwatch
from stallwatch.detectors.deadlock import closing_a_ring
from stallwatch.tracking.steps import Wait


def wait(step, *names, any=False, timed=False):
    declared = Wait(step, names, any, timed)
    declared.__enter__()
    return declared


def opened(run, *names):
    return [run.step(name).open() for name in names]


def test_a_cycle_is_reported_with_its_chain_once_it_has_stood(simulate):
    dog = simulate()
    with dog.run("review") as run:
        writer, critic = opened(run, "writer", "critic")
        wait(writer, "critic")
        dog.advance(1)
        closing = wait(critic, "writer")
        dog.advance(0.1)
        assert not dog.opened
        dog.advance(0.2)
        [incident] = dog.opened
        assert incident.summary == "Deadlock: writer → critic → writer"
        assert incident.cycle == ["writer", "critic"]
        assert incident.priority == 10
        dog.advance(900, tick=5)
        assert len(dog.opened) == 1, "and it is not reported again as a stall"
        closing.__exit__()
        dog.advance(0.1)
        assert [each.id for each in dog.resolved] == [incident.id]


def test_a_ring_is_reported_at_once_while_routine_looks_are_put_off(simulate, monkeypatch):
    dog = simulate()
    monkeypatch.setattr(dog.engine._detection.allowance, "left", lambda now: -1.0)
    monkeypatch.setattr(dog.engine._detection._for_rings, "spend", lambda seconds, now: None)
    with dog.run("review") as run:
        first, second, third, aside, between = opened(run, "first", "second", "third", "a", "b")
        wait(first, "second")
        wait(second, "third")
        wait(aside, "b")
        wait(between, "first")
        dog.advance(1)
        assert closing_a_ring(run) == []
        closing = wait(third, "first")
        assert closing in closing_a_ring(run)
        dog.advance(0.4)
        assert [each.cycle for each in dog.opened] == [["first", "second", "third"]]


def test_an_exchange_that_keeps_moving_is_no_deadlock(simulate):
    dog = simulate()
    with dog.run("review") as run:
        writer, critic = opened(run, "writer", "critic")
        wait(writer, "critic")
        for _ in range(50):
            back = wait(critic, "writer")
            dog.advance(0.15, tick=0.05)
            back.__exit__()
    assert not dog.opened


def test_an_any_wait_is_a_deadlock_only_once_its_last_way_out_is_gone(simulate):
    dog = simulate()
    with dog.run("r") as run:
        a, b, c = opened(run, "a", "b", "c")
        wait(a, "b", "c", any=True)
        wait(b, "a")
        dog.advance(2)
        assert not dog.opened
        wait(c, "a")
        dog.advance(0.4)
        assert sorted(culprit.path[-1] for culprit in dog.opened[0].culprits) == ["a", "b", "c"]


def test_a_cycle_with_a_timeout_is_only_ever_a_stall(simulate):
    dog = simulate(stall_after=10)
    with dog.run("r") as run:
        a, b = opened(run, "a", "b")
        wait(a, "b")
        wait(b, "a", timed=True)
        dog.advance(11)
        assert [incident.kind for incident in dog.opened] == ["stall"]


def test_a_wait_on_an_agent_reaches_the_tool_inside_its_task(simulate):
    dog = simulate()
    with dog.run("crew") as run:
        for agent, other in [("Writer", "Critic"), ("Critic", "Writer")]:
            wait(run.step("task", agent=agent).open().step("ask").open(), other)
            dog.advance(0.1)
        dog.advance(0.3)
        assert dog.opened[0].cycle == ["Writer", "Critic"]


def test_a_reentrant_call_is_no_deadlock(simulate):
    dog = simulate()
    with dog.run("r") as run:
        outer = run.step("a").open()
        middle = outer.step("b").open()
        middle.step("a").open()
        wait(outer, "b")
        wait(middle, "a")
        dog.advance(2)
    assert not dog.opened


def test_a_stall_blames_the_end_of_the_chain(simulate):
    dog = simulate(stall_after=10)
    with dog.run("r") as run:
        editor, researcher, _ = opened(run, "editor", "researcher", "fetcher")
        wait(editor, "researcher")
        wait(researcher, "fetcher")
        dog.advance(40)
        [incident] = dog.opened
    assert [culprit.path for culprit in incident.culprits] == [["r", "fetcher"]]
    assert "editor → researcher → fetcher" in incident.summary


def test_waiting_on_a_step_that_is_at_work_is_no_stall_even_as_it_ends(simulate):
    dog = simulate(stall_after=10)
    with dog.run("r") as run:
        waiter, worker = opened(run, "waiter", "worker")
        wait(waiter, "worker")
        for _ in range(49):
            worker.progress()
            dog.advance(1)
        worker.close()
        dog.advance(5)
    assert not dog.opened


def test_a_name_with_no_open_step_shows_in_the_stall(simulate):
    dog = simulate(stall_after=10)
    with dog.run("r") as run, run.step("writer"), stallwatch.waiting_on("critc"):
        dog.advance(11)
    assert "critc has no open step" in dog.opened[0].culprits[0].detail


def test_signals_do_nothing_outside_a_step():
    with stallwatch.waiting_on("x") as first, stallwatch.waiting_for_human() as second:
        assert {first, second, stallwatch.heartbeat(), stallwatch.mark_progress()} == {None}
    with pytest.raises(TypeError, match="names"):
        stallwatch.waiting_on(["a", "b"])


NAMES = "abcde"


@settings(max_examples=150)
@given(
    st.dictionaries(
        st.sampled_from(NAMES),
        st.tuples(st.sets(st.sampled_from(NAMES), min_size=1, max_size=3), st.booleans()),
    )
)
def test_a_deadlock_is_reported_exactly_when_some_step_could_never_finish(simulate, waits):
    finished = set()
    for _ in NAMES:
        for name in NAMES:
            targets, either = waits.get(name, ((), False))
            if (any if either else all)(target in finished for target in targets):
                finished.add(name)
    with simulate() as dog, dog.run("r") as run:
        for step in opened(run, *NAMES):
            if step.name in waits:
                wait(step, *waits[step.name][0], any=waits[step.name][1])
        dog.advance(0.3)
        blamed = {culprit.path[-1] for incident in dog.opened for culprit in incident.culprits}
    assert bool(blamed) == (len(finished) < len(NAMES))
    assert not blamed & finished
