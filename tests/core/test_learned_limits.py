"""`silent_after="auto"`."""

import json
import threading

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import heartbeat, waiting_for_human, waiting_on
from stallwatch.cli import main
from stallwatch.tracking import usual
from support.idle_time import settle


@pytest.fixture
def learning(simulate):
    """A watchdog that has seen `ask` take two seconds, thirty times."""

    def make(times=30, **options):
        dog = simulate(silent_after="auto", **{"stall_after": 300, **options})
        for _ in range(times):
            take(dog, 2)
        return dog

    return make


def take(dog, seconds, name="ask", error=None):
    with dog.run("job") as run:
        step = run.step(name).open()
        dog.advance(seconds, tick=1)
        step.close(error)
    dog.look()


def noticed_after(dog, name="ask"):
    """Seconds until a hang in this step is reported. It then fails."""
    before, began = len(dog.opened), dog.clock.now
    with dog.run("job") as run:
        step = run.step(name).open()
        while len(dog.opened) == before:
            dog.advance(1, tick=1)
        step.close(TimeoutError())
    dog.look()
    return dog.clock.now - began


def test_a_hang_is_a_warning_at_the_learned_limit_and_a_page_at_the_ordinary_one(learning):
    dog = learning()
    take(dog, 5)
    with dog.run("job") as run, run.step("ask"):
        dog.advance(19, tick=1)
        assert dog.opened == []
        dog.advance(280, tick=1)
        [warning] = dog.opened
        assert "quiet for 20.0s; the longest of its last 31 was 5.0s" in warning.summary
        assert (warning.kind, warning.priority, dog.having("escalated")) == ("stall", 5, [])
        dog.advance(100, tick=1)
        [page] = dog.having("escalated")
    assert (page.id, page.priority) == (warning.id, 9)
    assert str(page).startswith('Stalled: "job" has made no progress for 5m 00s')
    assert [each.id for each in dog.resolved] == [warning.id]


def test_each_name_has_a_limit_of_its_own_and_a_new_one_has_the_ordinary_limit(learning):
    dog = learning()
    for _ in range(20):
        take(dog, 14, "build")
    assert [noticed_after(dog, name) for name in ("ask", "build", "new")] == [20, 49, 300]


def test_a_budget_wins_and_stall_after_is_the_ceiling(learning):
    assert noticed_after(learning(budgets={"ask": 100})) == 100
    assert noticed_after(dog := learning(stall_after=10)) == 10
    assert dog.opened[0].priority == 9


@pytest.mark.parametrize(
    ("seconds", "error", "times"),
    [(25, None, 1), (200, None, 5), (400, None, 30), (15, OSError(), 9)],
)
def test_time_spent_hung_teaches_nothing(learning, seconds, error, times):
    dog = learning()
    for _ in range(times):
        take(dog, seconds, error=error)
    assert noticed_after(dog) == 20


def test_one_outage_that_holds_up_many_steps_teaches_nothing(learning):
    dog = learning()
    with dog.run("job") as run:
        steps = [run.step("ask").open() for _ in range(20)]
        dog.advance(200, tick=5)
        for step in steps:
            step.close()
    dog.look()
    assert noticed_after(dog) == 20


def test_a_step_that_has_become_slower_soon_stops_being_reported(learning):
    dog = learning()
    for _ in range(10):
        take(dog, 50)
    assert (len(dog.opened), noticed_after(dog)) == (3, 175)


def test_the_wait_for_a_first_sign_of_life_is_learned(simulate):
    dog = simulate(silent_after="auto")
    for _ in range(25):
        with dog.run("job") as run, run.step("ask"):
            dog.advance(30, tick=1)
            heartbeat()
            dog.advance(1, tick=1)
    assert dog.opened == []
    assert 84 <= noticed_after(dog) <= 105


def test_a_persons_time_is_neither_learned_nor_reported(learning):
    dog = learning()
    for _ in range(3):
        with dog.run("job") as run, run.step("ask"), waiting_for_human():
            dog.advance(100, tick=1)
    assert (dog.opened, noticed_after(dog)) == ([], 20)


def test_a_step_that_waits_for_another_is_not_blamed(learning):
    dog = learning()
    with dog.run("job") as run:
        run.step("build").open()
        with run.step("ask"), waiting_on("build"):
            dog.advance(100, tick=1)
    assert dog.opened == []


@pytest.mark.parametrize("policy", ["recover", "retry", "abort"])
@pytest.mark.parametrize("kind", ["model", "tool"])
def test_before_the_ordinary_limit_only_a_model_call_is_made_again_and_once(learning, kind, policy):
    dog, release, tries = learning(on_stall=policy), threading.Event(), []

    def ask():
        tries.append(dog.clock.now)
        return release.wait()

    def work():
        with dog.run("job") as run:
            tries.append(run.step("ask", kind=kind).call(ask))

    (thread := threading.Thread(target=work)).start()
    expected = 2 if kind == "model" and policy != "abort" else 1
    try:
        for count, seconds in ((1, 21), (expected, 250)):
            while len(tries) < count:
                dog.look()
                release.wait(0.01)
            settle()  # so that it is in its wait
            dog.advance(seconds, tick=1)
    finally:
        release.set()
        thread.join()
    assert (len(tries), tries[-1]) == (expected + 1, True)
    assert [each.priority for each in (*dog.opened, *dog.having("escalated"))] == [5]


def test_history_is_bounded_and_a_flood_of_names_spares_the_common_ones(learning, monkeypatch):
    monkeypatch.setattr(usual, "MAX_NAMES", 100)
    dog = learning()
    with dog.run("job") as run:
        for number in range(1000):
            run.step(f"page {number}").call(int)
    assert len(dog.engine.learning.history) <= 100
    assert noticed_after(dog) == 20


@given(st.lists(st.tuples(st.integers(0, 600), st.floats(0, 100)), max_size=40))
def test_a_history_keeps_few_batches_and_always_its_newest_steps(batches):
    kept = usual.merged(usual.Batch(*each) for each in batches)
    total = sum(steps for steps, _ in batches)
    assert len(kept) <= usual.WINDOW // usual.BATCH + 1
    assert min(total, usual.WINDOW) <= sum(each.steps for each in kept) <= total
    assert not batches or not batches[-1][1] or kept[-1].longest >= batches[-1][1]


def test_a_store_adds_up_what_processes_have_seen_and_limits_prints_it(learning, tmp_path):
    store = f"sqlite://{tmp_path}/store.db"
    for _ in range(3):
        with learning(times=7, store=store) as dog:
            take(dog, 10)
    assert noticed_after(learning(times=0, store=store)) == 35
    shown = CliRunner().invoke(main, ["limits", "--store", store]).output
    assert ["ask", "24", "10.0s", "35.0s"] in [line.split() for line in shown.splitlines()]
    assert 'budgets={"ask": "35s"}' in shown
    pasted = CliRunner().invoke(main, ["limits", "--store", store, "--json"]).output
    assert learning(budgets=pasted).settings.budgets == {"ask": 35}
    assert json.loads(pasted)["ask"] == "35s"


def test_the_work_that_was_learned_from_passes_its_pasted_budgets(simulate, tmp_path):
    def work(dog):
        with dog.run("job") as run:
            for _ in range(20):
                with run.step("ask"):
                    dog.advance(2, tick=2)
                with run.step("export"):
                    for _ in range(6):
                        dog.advance(5, tick=5)
                        heartbeat()
                with run.step("tools"), run.step("lookup"):
                    pass
            with run.step("tools"), run.step("rare"):
                dog.advance(60, tick=5)
        return dog.opened

    store = f"sqlite://{tmp_path}/store.db"
    with simulate(silent_after="auto", store=store, may_repeat="ask,export,tools,lookup") as dog:
        assert work(dog) == []
    pasted = CliRunner().invoke(main, ["limits", "--store", store, "--json"]).output
    assert work(simulate(budgets=pasted, may_repeat="ask,export,tools,lookup")) == []
    assert json.loads(pasted) == {"ask": "20s", "lookup": "20s"}
