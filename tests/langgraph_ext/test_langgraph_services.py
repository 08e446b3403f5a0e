"""Checkpointers, stores, retry policies, ids and pickling."""

import asyncio
import gc
import pickle
import threading
import time
import uuid
import weakref
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import RetryPolicy

from stallwatch import StallError
from stallwatch.adapter import current
from stallwatch_langgraph import StallwatchCallback
from support import line_with, run_program
from support.graphs import MODES, chat, config, line_of, run
from support.model_server import Call, Say


class State(TypedDict, total=False):
    text: str


def hang(*args, **kwargs):
    threading.Event().wait()  # hang


async def ahang(*args, **kwargs):
    await asyncio.Event().wait()  # ahang


def aborted(graph, options, mode="invoke"):
    with pytest.raises(StallError) as stopped:
        run(graph, {"text": ""}, options, mode)
    return stopped.value.incident


@pytest.fixture
def dog(watch):
    return watch(stall_after=1, on_stall="abort", metadata_keys="user_id, profile, absent")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("method", "name"), [("get_tuple", "read"), ("put", "write")])
def test_a_stuck_checkpointer_is_named(dog, mode, method, name):
    stuck = threading.Event()

    def once(self, *args):
        return (
            getattr(InMemorySaver, method)(self, *args) if stuck.is_set() else stuck.set() or hang()
        )

    async def aonce(self, *args):
        return once(self, *args) if stuck.is_set() else stuck.set() or await ahang()

    saver = type("Saver", (InMemorySaver,), {method: once, f"a{method}": aonce})()
    graph = line_of(State, ("node", lambda _: {}), checkpointer=saver)
    [culprit] = aborted(graph, config(dog, configurable={"thread_id": "1"}), mode).culprits
    assert culprit.path == ["LangGraph", f"checkpoint {name}"]
    assert culprit.where.endswith(line_with("ahang" if mode[0] == "a" else "hang", __file__))


def test_a_stuck_store_is_named_below_its_node_and_its_keys_stay_private(dog):
    store = type("Store", (InMemoryStore,), {"batch": hang})()
    graph = line_of(State, ("recall", lambda _: get_store().search(("secret",))), store=store)
    incident = aborted(graph, config(dog))
    assert incident.culprits[0].path == ["LangGraph", "recall", "store search"]
    assert "secret" not in incident.to_json()


def test_saving_is_not_counted_among_the_finished_steps(dog):
    graph = line_of(
        State, ("a", lambda _: {}), ("b", lambda _: hang()), checkpointer=InMemorySaver()
    )
    incident = aborted(graph, config(dog, configurable={"thread_id": "1"}))
    assert (incident.steps_completed, incident.last_step) == (1, "a")


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("hangs", [False, True])
def test_tries_under_a_retry_policy_are_finished_steps(simulate, mode, hangs):
    dog, tries = simulate(stall_after=10), []

    def fetch(state):
        tries.append(dog.advance(8, tick=1))
        if len(tries) < 4:
            raise ConnectionError
        dog.advance(5 * hangs, tick=1)

    policy = RetryPolicy(initial_interval=0.001, max_attempts=4, jitter=False)
    builder = StateGraph(State).add_node(fetch, retry_policy=policy).add_edge(START, "fetch")
    run(builder.compile(), {}, config(dog), mode)
    assert [incident.steps_completed for incident in dog.opened] == [3] * hangs


def test_a_retry_policys_pause_is_no_stall(simulate, monkeypatch):
    dog, errors = simulate(stall_after=10), [ConnectionError()] * 2
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: dog.advance(s, tick=1) if s > 10 else sleep(s))

    def fetch(state):
        if errors:
            raise errors.pop()

    policy = RetryPolicy(initial_interval=30, backoff_factor=3)
    builder = StateGraph(State).add_node(fetch, retry_policy=policy).add_edge(START, "fetch")
    builder.compile().invoke({}, config(dog))
    assert (dog.opened, dog.clock.now > 1120) == ([], True)


@pytest.mark.parametrize("mode", MODES)
def test_an_incident_has_the_conversations_ids_and_only_the_chosen_metadata(dog, mode):
    run_id = uuid.uuid4()
    metadata = {"user_id": 17, "email": "secret", "profile": {"name": "secret"}}
    options = config(dog, run_id=run_id, metadata=metadata)
    options["configurable"] = {"thread_id": "chat-5521", "api_key": "secret"}
    incident = aborted(line_of(State, ("node", lambda _: hang())), options, mode)
    assert incident.ids == {"thread_id": "chat-5521", "run_id": str(run_id), "user_id": "17"}
    assert "thread_id=chat-5521" in str(incident)
    assert "secret" not in incident.to_json()


def test_in_a_run_of_many_conversations_the_stuck_one_is_named(dog):
    graph = line_of(State, ("node", lambda state: (state["text"] == "b" and hang()) or {}))
    with pytest.raises(StallError) as stopped, dog.run("nightly", ids={"batch": 7}):  # noqa: PT012
        for thread in "abc":
            graph.invoke({"text": thread}, {"configurable": {"thread_id": thread}})
    assert stopped.value.incident.ids == {"thread_id": "b", "batch": "7"}


def test_a_model_that_is_named_by_its_endpoint_goes_by_its_class(dog):
    class Hosted(FakeListChatModel):
        model: str = "https://secret.example/v1/secret"

        def _call(self, *args, **kwargs):
            hang()

    graph = line_of(State, ("ask", lambda _: Hosted(responses=[]).invoke("q", model="secret")))
    assert aborted(graph, config(dog)).culprits[0].path == ["LangGraph", "ask", "Hosted"]


def test_a_tool_call_can_be_answered_with_a_note(dog, model):
    calls = []

    @tool
    def search(query: str) -> str:
        """Search."""
        calls.append(current().origin)
        return "rows"

    model.play(Call("search", query="x"), Say("done"))
    result = create_agent(chat(model), [search]).invoke({"messages": "go"}, config(dog))
    search.invoke("x", config(dog))
    asked, direct = calls
    note = asked.from_note("[stallwatch] no answer")
    assert isinstance(note, ToolMessage)
    assert (note.tool_call_id, note.status) == (result["messages"][2].tool_call_id, "error")
    assert (asked.answers_model, direct.answers_model) == (True, False)


def test_a_config_can_be_pickled_and_is_watched_where_it_arrives(dog, tmp_path):
    graph = line_of(State, ("node", lambda _: hang()))
    options = pickle.dumps({"callbacks": [StallwatchCallback(dog, run_id="order-17")]})
    assert aborted(graph, pickle.loads(options)).run_id == "order-17"
    source = f"""
        import pickle, threading
        from langgraph.graph import START, StateGraph
        builder = StateGraph(dict).add_node("n", lambda _: threading.Event().wait())
        builder.add_edge(START, "n").compile().invoke({{}}, pickle.loads({options!r}))
    """
    variables = {"STALLWATCH_STALL_AFTER": "1", "STALLWATCH_ON_STALL": "abort"}
    assert run_program(tmp_path, source, env=variables).incidents[0]["run_id"] == "order-17"


async def test_what_a_reader_throws_into_a_graphs_stream_reaches_it(dog):
    graph = line_of(State, ("a", lambda _: {"text": "a"}), ("b", lambda _: {"text": "b"}))
    stream = graph.astream({}, config(dog))
    await anext(stream)
    with pytest.raises(KeyError):
        await stream.athrow(KeyError())
    assert not dog.engine.runs


@pytest.mark.parametrize("mode", MODES)
def test_no_value_lives_longer_than_it_would_unwatched(dog, mode):
    class Value(dict):
        def __init__(self):
            made.append(weakref.ref(self))

    fetch = tool("fetch", description="Fetch.")(lambda word: Value())
    llm, made = FakeListChatModel(responses=["abc"]), []

    def node(state):
        fetch.invoke("x")
        llm.invoke("q", extra=Value())
        list(llm.stream("q", extra=Value()))
        get_store().put(("notes",), "key", Value())
        get_store().delete(("notes",), "key")
        return {"text": Value()}

    def survivors(options):
        made.clear()
        run(line_of(State, node, store=InMemoryStore()), {"text": Value()}, options, mode)
        return [reference() is not None for reference in made]

    gc.disable()
    try:
        assert survivors(config(dog)) == survivors({})
    finally:
        gc.enable()
