"""CrewAI's own slow work: memory, knowledge and event listeners."""

import asyncio
import json
import threading
from typing import Any

import pytest
from crewai import BaseLLM
from crewai.events import (
    CrewKickoffCompletedEvent,
    MemorySaveFailedEvent,
    TaskStartedEvent,
    crewai_event_bus,
)
from crewai.flow import Flow, start
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.memory.unified_memory import Memory
from crewai_ext import crews
from crewai_ext.crews import KICKOFFS, Flaky, Wedged, agent_of, clerk, crew_of, saying

import stallwatch_crewai
from stallwatch import Recover, StallError
from support import PATIENCE, line_with, until

FACT = "Lyon holds 40 pallets."
ANALYSIS = json.dumps({"memories": [FACT], "suggested_scope": "/stock", "importance": 0.5})


class Analyst(BaseLLM):
    think: Any

    def supports_function_calling(self):
        return False

    def call(self, *args, **kwargs):
        self.think()
        return ANALYSIS


class Records(list):
    """A storage that finds nothing. LanceDB takes seconds to import."""

    save = list.extend

    def search(self, *args, **kwargs):
        return []

    list_scopes = search

    def list_categories(self, **kwargs):
        return {}


def memory_of(save=str, recall=str, think=str):
    """It calls `save` as it embeds a fact, and `recall` as it embeds a query."""

    def embed(texts):
        (save if texts == [FACT] else recall)(texts)
        return [[1.0, 0.0] for _ in texts]

    return Memory(llm=Analyst(model="analyst", think=think), embedder=embed, storage=Records())


@pytest.fixture
def listen():
    """`listen(event_type, handler)` adds a handler to CrewAI's bus for one test."""
    added = []

    def add(kind, handler):
        added.append((kind, crewai_event_bus.on(kind)(handler)))

    yield add
    for kind, handler in added:
        crewai_event_bus.off(kind, handler)


def facts_in(memory):
    return [record.content for record in memory.storage]


@pytest.mark.parametrize("kind", [Flaky, Wedged])
@pytest.mark.parametrize("policy", ["abort", "retry", "recover"])
def test_a_hung_save_costs_neither_the_answer_nor_the_next_kickoff(watch, policy, kind):
    watchdog, save, fetch = watch(stall_after=2, on_stall=policy), kind(), Flaky(0)
    memory = memory_of(save=save)
    crew = crew_of(watchdog, clerk(fetch), memory=memory)
    assert crew.kickoff().raw == "42"
    assert facts_in(memory) == ([FACT] if policy == "retry" else [])
    assert crew.kickoff().raw == "42"
    assert (fetch.calls, set(facts_in(memory))) == (2, {FACT})
    [culprit] = [culprit for incident in watchdog.opened for culprit in incident.culprits]
    assert culprit.path == ["crew (background)", "memory save"]
    assert FACT not in watchdog.opened[0].to_json()


@pytest.mark.parametrize("kickoff", ["kickoff", "akickoff"])
def test_a_task_behind_a_hung_save_is_not_blamed(watch, listen, kickoff):
    failures = []
    listen(MemorySaveFailedEvent, lambda source, event: failures.append(event))
    watchdog = watch(stall_after=2, on_stall="abort")
    agents = agent_of(saying("first"), "First"), agent_of(saying("next"), "Next")
    crew = crew_of(watchdog, *agents, memory=memory_of(save=Flaky()))
    assert KICKOFFS[kickoff](crew).raw == "next"
    [incident] = watchdog.opened
    assert [culprit.path[1:] for culprit in incident.culprits] == [["memory save"]]
    assert incident.culprits[0].where.endswith(line_with("flaky", crews.__file__))
    until(lambda: failures)


def test_the_answer_outlives_a_hang_in_the_model_that_picks_the_facts(watch):
    watchdog = watch(stall_after=2, on_stall="abort")
    crew = crew_of(watchdog, agent_of(saying("done")), memory=memory_of(think=Flaky()))
    assert crew.kickoff().raw == "done"
    assert watchdog.opened[0].culprits[0].path[-2:] == ["memory save", "analyst"]


def test_a_save_is_watched_after_the_agents_kickoff_has_returned(watch):
    watchdog, memory = watch(stall_after=2, on_stall="retry"), memory_of(save=Flaky())
    agent = stallwatch_crewai.watch(agent_of(saying("done"), memory=memory), watchdog)
    assert agent.kickoff("Go.").raw == "done"
    assert watchdog.wait_for("resolved").actions[-1] == "retried Clerk:memory save"
    memory.drain_writes()
    assert facts_in(memory) == [FACT]


def test_a_fallback_is_not_mistaken_for_saved_records(watch):
    watchdog = watch(stall_after=2, on_stall=Recover(fallback=lambda *_: "spare"))
    memory = memory_of(save=Flaky())
    with watchdog.run("job"):
        assert memory.remember(FACT) is None


def test_a_method_that_waits_for_its_own_save_gets_the_error(watch):
    class Note(Flow):
        @start()
        def note(self):
            self.remember(FACT)

    watchdog = watch(stall_after=2, on_stall="abort")
    with pytest.raises(StallError) as raised:
        stallwatch_crewai.watch(Note(memory=memory_of(save=Flaky())), watchdog).kickoff()
    assert raised.value.incident.culprits[0].path[-1] == "memory save"
    assert len(watchdog.opened) == 1


@pytest.mark.parametrize("policy", ["retry", Recover(fallback=lambda *_: "spare")])
def test_a_hung_recall_is_named_and_freed_alone(watch, policy):
    watchdog = watch(budgets={"memory recall": 1}, on_stall=policy)
    crew = crew_of(watchdog, agent_of(saying("done")), memory=memory_of(recall=Flaky()))
    assert crew.kickoff().raw == "done"
    assert watchdog.opened[0].culprits[0].path == ["crew", "Clerk", "task 1", "memory recall"]


@pytest.mark.parametrize(
    ("text", "path"),
    [(FACT, ["crew", "knowledge load"]), ("done", ["crew", "Clerk", "task 1", "knowledge search"])],
)
def test_knowledge_behind_a_silent_embedder_is_named_and_retried(watch, model, text, path):
    def embed(exchange):
        if [each for each in model.requests if text in str(each)] == [exchange.body]:
            exchange.server.closing.wait()
        places = range(len(exchange.body["input"]))
        data = [{"object": "embedding", "index": n, "embedding": [1.0, 0.0]} for n in places]
        exchange.send_json(200, {"object": "list", "data": data, "model": "small"})

    model.script = lambda request: embed
    config = {"model_name": "small", "api_base": model.url, "api_key": "none"}
    agent = agent_of(
        saying("done"),
        knowledge_sources=[StringKnowledgeSource(content=FACT)],
        embedder={"provider": "openai", "config": config},
    )
    watchdog = watch(stall_after=3, on_stall="retry")
    assert crew_of(watchdog, agent).kickoff().raw == "done"
    [culprit] = watchdog.opened[0].culprits
    assert (culprit.path, culprit.blocked_on) == (path, "http")


@pytest.mark.parametrize("event", [TaskStartedEvent, CrewKickoffCompletedEvent])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_hung_listener_is_named_and_stopped_without_the_crew(watch, listen, event, is_async):
    def audit(source, event):
        threading.Event().wait()  # sync listener

    async def aaudit(source, event, state):
        await asyncio.Event().wait()  # async listener

    listen(event, handler := aaudit if is_async else audit)
    watchdog = watch(stall_after=2, on_stall="abort")
    assert crew_of(watchdog, agent_of(saying("done"))).kickoff().raw == "done"
    [culprit] = watchdog.wait_for().culprits
    assert (culprit.path[0], culprit.path[-1]) == ("crew (background)", handler.__name__)
    assert culprit.where.endswith(line_with(f"{'a' * is_async}sync listener", __file__))
    assert crewai_event_bus.flush(PATIENCE)
    assert len(watchdog.opened) == 1


def test_healthy_listeners_see_what_they_would_unwatched(watch, listen, capsys):
    seen = []

    class Audit:
        def __call__(self, source, event):
            seen.append(("object", event.type))

    async def note(source, event, state):
        seen.append(("async", event.type))

    def fail(source, event):
        raise KeyError("mine")

    for handler in (Audit(), note, fail):
        listen(TaskStartedEvent, handler)

    def heard(watchdog):
        seen.clear()
        crew_of(watchdog, agent_of(saying("done"))).kickoff()
        until(lambda: len(seen) == 2 and crewai_event_bus.flush(PATIENCE))
        until(lambda: "Sync handler error in fail" in capsys.readouterr().out)
        return sorted(seen)

    watchdog = watch(on_stall="abort")
    assert heard(watchdog) == heard(None)
    assert watchdog.opened == []
