"""Flows that hang, and flows that only look as if they did."""

import asyncio
import functools
import itertools
import threading

import pytest
from crewai.flow import Flow, and_, human_feedback, listen, or_, router, start
from crewai.flow.async_feedback import HumanFeedbackPending
from crewai.flow.persistence import SQLiteFlowPersistence
from crewai_ext.crews import Flaky, Wedged, clerk, crew_of, saying
from pydantic import BaseModel

from stallwatch import Recover, StallError
from stallwatch.adapter import current
from stallwatch_crewai import watch as watched
from support import line_with

# CrewAI leaves one behind when a sync kickoff on an event loop ends in any RuntimeError.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .*_run_flow. was never awaited")

FETCH = {"fetch": 0.3}


def fan_out(fetch, other):
    class Report(Flow):
        @start()
        def begin(self):
            return "a"

        @listen(begin)
        def fetch(self, key):
            self.state["fetched"] = fetch(key)
            return self.state["fetched"]

        @listen(begin)
        def count(self):
            return other()

        @listen(and_("fetch", count))
        def join(self):
            return "joined"

        @listen(join)
        def end(self):
            return [each for each in self.method_outputs if each not in ("a", "7", "joined")]

    return Report()


def _streamed(flow):
    if not hasattr(flow, "stream_events"):
        pytest.skip("this CrewAI has no stream_events")
    stream = flow.stream_events()
    list(stream)
    return stream.result


async def _sync_on_a_loop(flow):
    return flow.kickoff()


KICKOFFS = {
    "kickoff": lambda flow: flow.kickoff(),
    "kickoff_async": lambda flow: asyncio.run(flow.kickoff_async()),
    "akickoff": lambda flow: asyncio.run(flow.akickoff()),
    "stream": _streamed,
    "kickoff in a loop": lambda flow: asyncio.run(_sync_on_a_loop(flow)),
}


@pytest.mark.parametrize("kickoff", KICKOFFS.values(), ids=KICKOFFS)
def test_each_kind_of_kickoff_is_aborted_and_then_runs_again(watch, kickoff):
    watchdog = watch(budgets=FETCH, on_stall="abort")
    flow = watched(fan_out(Flaky(), Flaky(0, "7")), watchdog)
    with pytest.raises(StallError) as raised:
        kickoff(flow)
    assert [c.path for c in raised.value.incident.culprits] == [["Report", "fetch"]]
    assert kickoff(flow) == ["42"]
    assert len(watchdog.opened) == 1


@pytest.mark.parametrize("kind", [Flaky, Wedged])
@pytest.mark.parametrize(
    ("policy", "result"),
    [("retry", "42"), (Recover(fallback=lambda incident, key: f"no {key}"), "no a")],
)
def test_a_recovered_method_still_reaches_the_join(watch, kind, policy, result):
    other = Flaky(0, "7")
    flow = watched(fan_out(kind(), other), watch(budgets=FETCH, on_stall=policy))
    assert flow.kickoff() == [result]
    assert other.calls == 1


def plainly_decorated(method):
    return functools.wraps(method)(lambda self: method(self))


@pytest.mark.parametrize("decorate", [lambda method: method, plainly_decorated])
def test_an_async_method_is_blamed_at_its_line_and_retried(watch, decorate):
    calls = itertools.count()

    class Wait(Flow):
        @start()
        @decorate
        async def fetch(self):
            if next(calls) == 0:
                await asyncio.Queue().get()  # async method
            return "42"

    watchdog = watch(budgets=FETCH, on_stall="retry")
    assert watched(Wait(), watchdog).kickoff() == "42"
    [culprit] = watchdog.opened[0].culprits
    assert (culprit.path, culprit.blocked_on) == (["Wait", "fetch"], "queue")
    assert culprit.where.endswith(line_with("async method", __file__))


def test_a_crew_in_a_method_is_watched_with_the_flow(watch):
    fetch = Flaky()

    class Hire(Flow):
        @start()
        async def hire(self):
            return (await crew_of(None, clerk(fetch)).akickoff()).raw

    watchdog = watch(budgets=FETCH, on_stall="retry")
    assert watched(Hire(), watchdog).kickoff() == "42"
    path = ["Hire", "hire", "crew", "Clerk", "task 1", "fetch"]
    assert watchdog.opened[0].culprits[0].path == path


def test_the_stuck_loser_of_a_race_is_seen_though_the_flow_has_its_result(watch):
    hang = Flaky()

    class Race(Flow):
        @start()
        def begin(self):
            pass

        @listen(begin)
        def fetch(self):
            hang()

        @listen(begin)
        def cached(self):
            hang.entered.wait()

        @listen(or_(fetch, cached))
        def end(self):
            return "done"

    watchdog = watch(budgets={"fetch": 1}, on_stall="retry")
    assert watched(Race(), watchdog).kickoff() == "done"
    assert watchdog.opened[0].culprits[0].path == ["Race", "fetch"]


def test_methods_that_take_two_locks_in_opposite_order_are_a_deadlock(watch):
    one, two, both = asyncio.Lock(), asyncio.Lock(), asyncio.Barrier(2)

    class Books(Flow):
        @start()
        async def sell(self):
            async with one:
                await both.wait()
                async with two:
                    pass

        @start()
        async def refund(self):
            async with two:
                await both.wait()
                async with one:
                    pass

    with pytest.raises(StallError) as raised:
        watched(Books(), watch(on_stall="abort")).kickoff()
    incident = raised.value.incident
    assert (incident.kind, sorted(incident.cycle)) == ("deadlock", ["refund", "sell"])


class Draft(BaseModel):
    text: str = ""
    laps: int = 0


def looping(write, done):
    """Two branches and their join go round until `done`."""

    class Edit(Flow[Draft]):
        _tries: int = 0

        @start("again")
        def draft(self):
            current().run.host.look()  # or CrewAI's own limit might end the loop first
            write(self)

        @listen(draft)
        async def spell(self):
            return "ok"

        @listen(draft)
        def style(self):
            return "ok"

        @router(and_(spell, style))
        def judge(self):
            return "good" if done(self) else "again"

        @listen("good")
        def publish(self):
            return "published"

    return Edit()


def test_a_loop_in_which_a_crew_gives_the_same_answer_is_a_livelock(watch):
    flow = looping(lambda flow: crew_of(None, clerk(str)).kickoff(), lambda flow: False)
    with pytest.raises(StallError) as raised:
        watched(flow, watch(on_stall="abort")).kickoff()
    assert raised.value.incident.kind == "livelock"


@pytest.mark.parametrize("write", [id, lambda flow: crew_of(None, clerk(str)).kickoff()])
def test_a_loop_through_parallel_branches_that_changes_nothing_is_a_livelock(watch, write):
    flow = looping(write, lambda flow: False)
    with pytest.raises(StallError) as raised:
        watched(flow, watch(on_stall="abort")).kickoff()
    incident = raised.value.incident
    assert incident.kind == "livelock"
    assert {culprit.path[1] for culprit in incident.culprits} == {
        "draft",
        "spell",
        "style",
        "judge",
    }


@pytest.mark.parametrize("place", ["state", "attribute", "private attribute"])
def test_a_loop_that_counts_is_healthy(watch, place):
    name = {"state": "laps", "attribute": "tries", "private attribute": "_tries"}[place]

    def holder(flow):
        return flow.state if place == "state" else flow

    def write(flow):
        flow.state.text = saying("same").call("Write.")
        setattr(holder(flow), name, getattr(holder(flow), name, 0) + 1)

    watchdog = watch(on_stall="abort")
    flow = looping(write, lambda flow: getattr(holder(flow), name) == 9)
    assert watched(flow, watchdog).kickoff() == "published"
    assert watchdog.opened == []


def test_a_flow_that_polls_is_a_stall_at_its_limit_and_no_livelock(simulate):
    watchdog = simulate(stall_after=20)

    class Poll(Flow):
        @start("again")
        def ask_job(self):
            watchdog.advance(1, tick=0.5)
            return "pending" if watchdog.clock() < began + 30 else "ready"

        @router(ask_job)
        def judge(self, status):
            return "again" if status == "pending" else "done"

    began = watchdog.clock()
    watched(Poll(), watchdog).kickoff()
    [incident] = watchdog.opened
    assert (incident.kind, "repeated" in incident.summary) == ("stall", True)


def test_a_join_that_fired_on_an_earlier_lap_is_no_dead_end(watch):
    class Twice(Flow):
        @start("again")
        def begin(self):
            self.state["laps"] = self.state.get("laps", 0) + 1

        @router(begin)
        def choose(self):
            return "check" if self.state["laps"] == 1 else "skip"

        @router(and_(begin, "check"))
        def join(self):
            return "again"

    watchdog = watch()
    flow = watched(Twice(), watchdog)
    flow.kickoff()
    assert (flow.state["laps"], watchdog.opened) == (2, [])


def test_a_dead_end_says_what_came_and_what_did_not(watch):
    class Order(Flow):
        @start()
        def pay(self):
            pass

        @listen(and_(pay, or_("checked", "waived")))
        def ship(self):
            pass

    watchdog = watch()
    watched(Order(), watchdog).kickoff()
    [culprit] = watchdog.opened[0].culprits
    assert (culprit.path, culprit.detail) == (
        ["Order", "ship"],
        "got pay, but never checked, waived",
    )


def test_a_person_may_be_slow_and_give_the_same_answer_often(simulate, monkeypatch):
    watchdog, answers = simulate(stall_after=5, on_stall="abort"), iter(["no"] * 8 + ["yes"] * 2)

    def person(prompt=""):
        watchdog.advance(60, tick=5)
        return next(answers)

    class Review(Flow):
        @start("again")
        @human_feedback(message="Good?")
        def draft(self):
            return "text"

        @router(draft)
        def judge(self):
            return "again" if self.last_human_feedback.feedback == "no" else "good"

        @listen("good")
        def confirm(self):
            return self.ask("Sure?")

    monkeypatch.setattr("builtins.input", person)
    assert watched(Review(), watchdog).kickoff() == "yes"
    assert watchdog.opened == []


def test_a_branch_that_hangs_beside_a_person_is_still_seen(watch, monkeypatch):
    watchdog = watch(budgets=FETCH, on_stall="retry")
    fetched = threading.Event()
    hang = Flaky()

    class Both(Flow):
        @start()
        @human_feedback(message="Good?")
        def draft(self):
            return "text"

        @start()
        def fetch(self):
            hang()
            fetched.set()

    monkeypatch.setattr("builtins.input", lambda prompt="": str(fetched.wait()))
    watched(Both(), watchdog).kickoff()
    assert [c.path for each in watchdog.opened for c in each.culprits] == [["Both", "fetch"]]


def test_a_flow_that_pauses_for_feedback_is_no_dead_end_and_is_watched_as_it_resumes(
    watch, tmp_path
):
    hang = Flaky()

    class Later:
        def request_feedback(self, context, flow):
            raise HumanFeedbackPending(context=context)

    class Review(Flow):
        @start()
        def begin(self):
            pass

        @listen(begin)
        @human_feedback(message="Good?", provider=Later())
        def draft(self):
            return "text"

        @listen(and_(begin, draft))
        def file(self):
            pass

        @listen(draft)
        def fetch(self):
            return hang()

    watchdog = watch(budgets=FETCH, on_stall="retry")
    saved = SQLiteFlowPersistence(str(tmp_path / "flows.db"))
    pending = watched(Review(persistence=saved), watchdog).kickoff()
    assert (type(pending), watchdog.opened) == (HumanFeedbackPending, [])
    resumed = Review.from_pending(pending.context.flow_id, saved)
    assert watched(resumed, watchdog).resume("yes") == "42"
    assert watchdog.opened[0].culprits[0].path == ["Review", "fetch"]
