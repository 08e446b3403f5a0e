"""Programs that only look stuck. All run with recovery on, so a false alarm would break them."""

import asyncio
import itertools
import operator
from typing import Annotated, TypedDict

import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel, FakeListLLM, ParrotFakeChatModel
from langchain_core.messages import HumanMessage
from langchain_core.rate_limiters import InMemoryRateLimiter
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from stallwatch.adapter import current
from stallwatch.adapter.seams import find
from stallwatch_langgraph import StallwatchCallback, seams
from support import run_program
from support.graphs import MODES, chat, config, line_of, run
from support.model_server import Call, Say


class State(TypedDict, total=False):
    count: Annotated[int, operator.add]
    text: str


@pytest.fixture
def dog(watch):
    watchdog = watch(stall_after=1.5, on_stall="abort")
    yield watchdog
    assert (watchdog.opened, watchdog.engine.runs) == ([], {})


@pytest.fixture
def timed(simulate):
    """As `dog`, with time that passes only by `advance`."""
    watchdog = simulate(stall_after=1.5, on_stall="abort")
    yield watchdog
    assert (watchdog.opened, watchdog.engine.runs) == ([], {})


def counting(schema=State, **options):
    builder = StateGraph(schema).add_node("add", lambda _: {"count": 1}, **options)

    def route(state: schema):
        return END if dict(state)["count"] >= 20 else "add"

    return builder.add_edge(START, "add").add_conditional_edges("add", route).compile()


@pytest.mark.parametrize("mode", MODES)
def test_a_state_that_advances_is_no_livelock(dog, mode):
    assert run(counting(), {"count": 0}, config(dog), mode)["count"] == 20
    assert current() is None


def test_nor_where_the_node_sees_only_part_of_the_state_or_it_is_a_model(dog):
    class Narrow(TypedDict):
        text: str

    class Model(pydantic.BaseModel):
        count: Annotated[int, operator.add] = 0

    assert counting(input_schema=Narrow).invoke({"text": "x"}, config(dog))["count"] == 20
    assert counting(Model).invoke({}, config(dog))["count"] == 20


@pytest.mark.parametrize("mode", MODES)
def test_identical_branches_are_siblings_even_one_at_a_time(dog, mode):
    builder = StateGraph(State).add_node("vote", lambda _: {"count": 1})
    builder.add_conditional_edges(START, lambda _: [Send("vote", "same")] * 12)
    assert run(builder.compile(), {}, config(dog, max_concurrency=1), mode)["count"] == 12


def test_identical_functional_tasks_that_run_side_by_side_are_siblings(dog):
    vote = task(lambda question: "yes", name="vote")
    poll = entrypoint()(
        lambda question: [job.result() for job in [vote(question) for _ in range(40)]]
    )
    assert poll.invoke("q", config(dog, max_concurrency=3)) == ["yes"] * 40


def flaky_tool(failures):
    tries = itertools.count()

    @tool
    def flaky(word: str) -> str:
        """Fails at first."""
        if next(tries) < failures:
            raise ConnectionError("down")
        return "up"

    return flaky


def test_the_frameworks_own_retries_are_no_livelock(dog, model):
    by_node, by_runnable = (
        flaky_tool(7),
        flaky_tool(7).with_retry(stop_after_attempt=9, wait_exponential_jitter=False),
    )
    builder = StateGraph(State).add_edge(START, "a").add_edge("a", "b")
    policy = RetryPolicy(initial_interval=0.001, max_attempts=9, jitter=False)
    builder.add_node("a", lambda _: {"text": by_node.invoke("x")}, retry_policy=policy)
    builder.add_node("b", lambda _: {"text": by_runnable.invoke("x")})
    assert builder.compile().invoke({}, config(dog))["text"] == "up"

    model.play(Call("flaky", word="x"), Say("fine"))
    middleware = [ToolRetryMiddleware(max_retries=9, initial_delay=0, jitter=False)]
    agent = create_agent(chat(model), [flaky_tool(7)], middleware=middleware)
    with dog.run("slow to start") as outer:
        outer.excuse(30)
        assert agent.invoke({"messages": "go"}, config(dog))["messages"][-2].content == "up"


@pytest.mark.parametrize(
    "llm", [FakeListChatModel(responses=["spam"]), FakeListLLM(responses=["spam"])]
)
def test_a_model_that_gives_a_batch_the_same_label_is_no_livelock(dog, llm):
    graph = line_of(
        State, ("label", lambda _: {"count": len([llm.invoke(f"mail {n}") for n in range(12)])})
    )
    assert graph.invoke({}, config(dog))["count"] == 12


def test_tokens_are_progress_and_so_is_a_rate_limiters_pause(timed):
    class Limiter(InMemoryRateLimiter):
        def _consume(self):
            timed.advance(2)
            return True

    class Slow(FakeListChatModel):
        def _stream(self, *args, **kwargs):
            for chunk in super()._stream(*args, **kwargs):
                timed.advance(0.5)
                yield chunk

    llm = Slow(responses=["abcdefghij"], rate_limiter=Limiter())
    graph = line_of(
        State, ("talk", lambda _: {"text": "".join(c.content for c in llm.stream("hi"))})
    )
    assert graph.invoke({}, config(timed))["text"] == "abcdefghij"


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_consumer_may_be_slow_or_walk_away(timed):
    chunks = counting().stream({"count": 0}, config(timed))
    next(chunks)
    assert current() is None
    timed.advance(2)
    next(chunks)
    chunks.close()

    async def walk_away():
        async for _ in counting().astream({"count": 0}, config(timed)):
            break

    asyncio.run(walk_away())


@pytest.mark.parametrize("mode", MODES)
def test_an_interrupt_closes_the_run_and_is_no_dead_end(dog, mode):
    builder = StateGraph(State).add_edge(START, "a").add_edge(START, "ask")
    builder.add_node("a", lambda _: {}).add_node("ask", lambda _: {"text": interrupt("ok?")})
    builder.add_node("pay", lambda _: {"count": 1}).add_edge(["a", "ask"], "pay")
    graph = builder.compile(checkpointer=InMemorySaver())
    options = config(dog, configurable={"thread_id": "1"})
    assert "__interrupt__" in run(graph, {}, options, mode)
    assert run(graph, Command(resume="yes"), options, mode) == {"count": 1, "text": "yes"}


async def test_other_callbacks_and_event_streams_see_what_they_would_unwatched(dog):
    class Names(BaseCallbackHandler):
        def __init__(self):
            self.seen = []

        def on_chain_start(self, *args, name=None, **kwargs):
            self.seen.append(name)

    async def observe(*ours):
        names = Names()
        callbacks = [*ours, names]
        events = counting().astream_events({"count": 17}, {"callbacks": callbacks})
        found = [(event["event"], event["name"]) async for event in events], names.seen
        assert callbacks == [*ours, names]
        return found

    assert await observe(StallwatchCallback(dog)) == await observe()


def test_a_nodes_own_error_comes_through_unchanged(dog):
    with pytest.raises(ZeroDivisionError):
        line_of(State, ("fail", lambda _: 1 / 0)).invoke({}, config(dog))


def test_a_graph_without_the_callback_stays_unwatched(dog):
    StallwatchCallback(dog)
    assert line_of(State, ("ask", lambda _: {"text": repr(current())})).invoke({})["text"] == "None"


def test_every_seam_is_there(dog):
    seams.probe()
    assert seams.found
    assert all(seams.found.values())


def test_a_seam_that_is_gone_is_said_once_and_changes_no_result(tmp_path):
    seams.probe()
    wrapped = [place for place in seams.found if hasattr(find(place), "__wrapped__")]
    places = [place for place in wrapped if "Base" not in place or "langchain" in place]
    source = f"""
        import functools, importlib, os
        from langchain_core.language_models import FakeListChatModel
        from langgraph.graph import START, MessagesState, StateGraph
        import stallwatch.adapter
        llm = FakeListChatModel(responses=["hello"])
        builder = StateGraph(MessagesState).add_node("n", lambda s: dict(messages=llm.invoke("hi")))
        graph = builder.add_edge(START, "n").compile()
        for place in {places}:
            if os.fork():
                assert os.wait()[1] == 0
                continue
            module, path = place.split(":")
            *owners, name = path.split(".")
            owner = functools.reduce(getattr, owners, importlib.import_module(module))
            original = getattr(owner, name)
            delattr(owner, name)  # as if it had another name in this version
            from stallwatch_langgraph import StallwatchCallback
            callback = StallwatchCallback()
            setattr(owner, name, original)
            state = graph.invoke(dict(messages="hi"), dict(callbacks=[callback]))
            os._exit(state["messages"][-1].content != "hello")
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.incidents) == (0, [])
    assert done.stderr.count("has no langgraph.pregel._runner:run_with_retry") == 1
    assert "Traceback" not in done.stderr


def test_the_very_first_stream_of_a_process_is_watched_as_any_other(tmp_path):
    source = """
        from langgraph.graph import START, MessagesState, StateGraph
        from stallwatch.adapter import current
        from stallwatch_langgraph import StallwatchCallback
        builder = StateGraph(MessagesState).add_node("n", lambda _: print(current().run.id))
        graph = builder.add_edge(START, "n").compile()
        list(graph.stream({"messages": []}, {"callbacks": [StallwatchCallback(run_id="first")]}))
    """
    assert run_program(tmp_path, source).stdout == "first\n"


def test_a_chains_reader_may_be_slow(timed):
    chain = RunnableLambda(str.upper) | FakeListChatModel(responses=["a"])
    assert [timed.advance(2) or chunk.content for chunk in chain.stream("hi", config(timed))] == [
        "a"
    ]


def test_calls_that_differ_in_their_settings_or_share_a_batch_are_no_laps(dog):
    llm, inner = ParrotFakeChatModel(), line_of(State, ("mail", lambda _: {}))

    def node(state):
        for number in range(8):
            inner.invoke({}, {"configurable": {"user": number}})
        for number in range(8):
            llm.invoke("q", temperature=number / 10)
        llm.generate([[HumanMessage("q")]] * 8)
        return {"count": len(llm.batch(["q"] * 8, {"max_concurrency": 1}))}

    assert line_of(State, node).invoke({}, config(dog))["count"] == 8


def test_what_a_node_streams_is_progress(timed):
    def talk(state):
        for number in range(10):
            timed.advance(0.25)
            get_stream_writer()(number)

    chunks = line_of(State, talk).stream({}, config(timed), stream_mode="custom")
    assert list(chunks) == list(range(10))


def test_install_watches_graphs_but_no_model_tool_or_chain_outside_one(tmp_path):
    source = """
        import stallwatch
        from langchain_core.language_models import FakeListChatModel
        from langchain_core.runnables import RunnableLambda
        from langchain_core.tools import tool
        from langgraph.graph import START, StateGraph
        from stallwatch.adapter import current
        stallwatch.install()
        def say(word=None):
            print(current() and current().kind)
        class Model(FakeListChatModel):
            def _call(self, *args, **kwargs):
                return str(say())
        Model(responses=[]).invoke("x")
        tool("say", description="?")(say).invoke("x")
        RunnableLambda(say).invoke("x")
        StateGraph(dict).add_node(say).add_edge(START, "say").compile().invoke({})
    """
    assert run_program(tmp_path, source).stdout.split() == ["None", "None", "None", "node"]
