import asyncio
import contextlib
import itertools
import operator
import threading
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, Send, interrupt

from stallwatch import Recover, StallError
from stallwatch_langgraph import StallwatchCallback
from support import line_with, run_program, until
from support.graphs import MODES, chat, config, in_lockstep, line_of, run
from support.model_server import Call, Say, Silence

LIMIT = 1.0


class State(TypedDict, total=False):
    done: Annotated[list, operator.add]
    report: str


def hang():
    threading.Event().wait()  # hang


def five_workers(started, **options):
    def review(job):
        started.append(job)
        if job == "billing" and started.count(job) == 1:
            hang()
        return {"done": [job]}

    builder = StateGraph(State).add_node(review).add_edge("review", "merge")
    builder.add_node("merge", lambda state: {"report": " ".join(sorted(state["done"]))})
    jobs = ["api", "billing", "core", "db", "web"]
    builder.add_conditional_edges(START, lambda _: [Send("review", job) for job in jobs])
    return builder.compile(**options)


@pytest.mark.parametrize("mode", MODES)
def test_one_of_five_branches_is_named_and_only_it_runs_again(watch, mode):
    dog, started = watch(stall_after=LIMIT, on_stall="retry"), []
    assert run(five_workers(started), {}, config(dog), mode)["report"] == "api billing core db web"
    assert len(started) == 6
    [incident] = dog.opened
    [culprit] = incident.culprits
    assert (culprit.path, culprit.blocked_on) == (["LangGraph", "review"], "event")
    assert culprit.where.endswith(line_with("hang", __file__))
    assert (incident.steps_completed, incident.branches) == (4, 5)


@pytest.mark.parametrize("mode", MODES)
def test_a_fallback_stands_as_the_branchs_result_and_the_join_runs(watch, mode):
    policy = Recover(fallback=lambda incident, job: {"done": [job.upper()]})
    result = run(five_workers([]), {}, config(watch(stall_after=LIMIT, on_stall=policy)), mode)
    assert result["report"] == "BILLING api core db web"


@pytest.mark.parametrize("mode", MODES)
def test_after_an_abort_the_checkpoint_resumes_with_the_finished_work(watch, mode):
    dog, started = watch(stall_after=LIMIT, on_stall="abort"), []
    graph = five_workers(started, checkpointer=InMemorySaver())
    options = config(dog, configurable={"thread_id": "1"})
    with pytest.raises(StallError):
        run(graph, {}, options, mode)
    assert run(graph, None, options, mode)["report"] == "api billing core db web"
    assert len(started) == 6


def test_branches_held_back_by_max_concurrency_are_the_queue(watch):
    dog = watch(stall_after=LIMIT, on_stall="abort")
    with pytest.raises(StallError) as stopped:
        five_workers([]).invoke({}, config(dog, max_concurrency=1))
    assert stopped.value.incident.queue_depth == 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("call", ["invoke", "stream"])
def test_a_silent_model_call_is_retried_without_its_node(watch, model, mode, call):
    model.play(Silence(), Say("hello there"))
    llm, entered = chat(model), []

    def answer(state):
        entered.append(1)
        replies = [llm.invoke("secret")] if call == "invoke" else llm.stream("secret")  # ask
        return {"report": "".join(reply.content for reply in replies)}

    dog = watch(stall_after=2, on_stall="retry")
    assert run(line_of(State, answer), {}, config(dog), mode)["report"] == "hello there"
    [incident] = dog.opened
    assert (entered, incident.culprits[0].path[1:]) == ([1], ["answer", "gpt-4o-mini"])
    assert incident.culprits[0].blocked_on == "http"
    assert "secret" not in incident.to_json()


async def test_a_model_calls_fallback_may_be_plain_text(watch, model):
    model.play(Silence())
    policy = {
        "gpt-4o-mini": Recover(fallback=lambda _, messages: f"no answer to {messages[0].content}")
    }
    agent = create_agent(chat(model))
    state = await agent.ainvoke({"messages": "hi"}, config(watch(stall_after=2, on_stall=policy)))
    assert state["messages"][-1].content == "no answer to hi"


@tool
def look_up(word: str) -> str:
    """Never answers."""
    hang()


@pytest.mark.parametrize("mode", MODES)
def test_a_tools_fallback_reaches_the_model(watch, model, mode):
    model.play(Call("look_up", word="cat"), Say("sorry"))
    policy = Recover(fallback=lambda _, arguments: f"{arguments['word']} timed out")
    dog = watch(stall_after=60, budgets={"look_up": LIMIT}, on_stall=policy)
    run(create_agent(chat(model), [look_up]), {"messages": "hi"}, config(dog), mode)
    assert model.requests[-1]["messages"][-1]["content"] == "cat timed out"


def test_an_abort_is_neither_handed_to_the_model_nor_retried_nor_handled(watch, model):
    model.play(Call("look_up", word="cat"))
    llm = chat(model)
    builder = StateGraph(MessagesState).add_edge(START, "agent").add_edge("tools", "agent")
    builder.add_node("agent", lambda state: {"messages": llm.invoke(state["messages"])})
    builder.add_node(
        "tools",
        ToolNode([look_up], handle_tool_errors=True),
        retry_policy=RetryPolicy(retry_on=Exception),
        error_handler=lambda state: {"messages": "handled"},
    )
    builder.add_conditional_edges("agent", tools_condition)
    dog = watch(stall_after=60, budgets={"look_up": LIMIT}, on_stall="abort")
    with pytest.raises(StallError):
        builder.compile().invoke({"messages": "hi"}, config(dog))
    assert len(model.requests) == 1


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_functional_task_is_replaced(watch, mode):
    fetch = task(lambda number: hang() if number == 2 else number, name="fetch")

    def gather(numbers):
        return [job.result() for job in [fetch(n) for n in numbers]]

    async def agather(numbers):
        return await asyncio.gather(*[fetch(n) for n in numbers])

    dog = watch(stall_after=LIMIT, on_stall=Recover(fallback=lambda *_: 0))
    assert run(
        entrypoint()(gather if mode == "invoke" else agather), [1, 2, 3], config(dog), mode
    ) == [1, 0, 3]
    assert dog.opened[0].culprits[0].path[-1] == "fetch"


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_functional_task_that_is_called_for_ever_is_a_livelock(watch, mode):
    ask = task(lambda question: "not yet", name="ask")

    def loop(question):
        while ask(question).result():
            pass

    async def aloop(question):
        while await ask(question):
            pass

    with pytest.raises(StallError, match="ask keeps running"):
        run(
            entrypoint()(loop if mode == "invoke" else aloop),
            "q",
            config(watch(on_stall="abort")),
            mode,
        )


def test_a_subgraph_on_a_bare_thread_is_found_through_its_config(watch):
    inner = line_of(State, ("stuck", lambda _: hang()))

    def outer(state, config):
        def call():
            with contextlib.suppress(StallError):
                inner.invoke({}, config)

        worker = threading.Thread(target=call)
        worker.start()
        worker.join()

    with pytest.raises(StallError) as stopped:
        line_of(State, outer).invoke({}, config(watch(stall_after=LIMIT, on_stall="abort")))
    assert stopped.value.incident.culprits[0].path == ["LangGraph", "outer", "stuck"]


def test_a_hung_router_or_checkpointer_is_blamed_on_its_own_line(watch):
    class Stuck(InMemorySaver):
        def put(self, *args):
            hang()

    routed = (
        StateGraph(State).add_node("a", lambda _: {}).add_conditional_edges(START, lambda _: hang())
    )
    saved = line_of(State, ("a", lambda _: {}), checkpointer=Stuck())
    for graph in (routed.compile(), saved):
        dog = watch(stall_after=LIMIT, on_stall="abort")
        with pytest.raises(StallError) as stopped:
            graph.invoke({}, config(dog, configurable={"thread_id": "1"}))
        assert stopped.value.incident.culprits[0].where.endswith(line_with("hang", __file__))


async def test_one_callback_keeps_concurrent_runs_apart_and_cancel_takes_the_given_id(watch):
    dog, release = watch(), asyncio.Event()
    callback = StallwatchCallback(dog)

    async def wait(state):
        await release.wait()
        return {"report": "done"}

    graph = line_of(State, wait).with_config(callbacks=[callback])
    calls = [
        asyncio.create_task(graph.ainvoke({}, {"metadata": {"stallwatch_run_id": n}})) for n in "ab"
    ]
    await asyncio.to_thread(
        until, lambda: sum(len(run.steps) for run in list(dog.engine.runs)) == 4
    )
    dog.cancel("a")
    with pytest.raises(StallError):
        await calls[0]
    release.set()
    assert (await calls[1])["report"] == "done"


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_runnable_that_is_no_graph_is_watched_too(watch, mode):
    dog = watch(stall_after=0.3)
    chain = RunnableLambda(lambda _: dog.wait_for().kind) | RunnableLambda(str.upper)
    assert run(chain, 1, config(dog), mode) == "STALL"
    assert not dog.engine.runs


@pytest.mark.parametrize("mode", ["invoke", "astream"])
def test_the_same_tool_call_in_other_words_is_a_livelock(simulate, model, mode):
    count, dog = itertools.count(), simulate(on_stall="abort")
    model.script = lambda _: Say(f"Attempt {next(count)}", calls=[("query", {"sql": "x"})])
    query = tool("query", description="Runs SQL.")(lambda sql: "Error: no such table")
    with pytest.raises(StallError, match="Livelock") as stopped:
        run(
            create_agent(chat(model), [query]),
            {"messages": "go"},
            in_lockstep(dog),
            mode,
        )
    assert "query" in stopped.value.incident.cycle
    assert len(model.requests) <= 8


@pytest.mark.parametrize("uses_tool", [False, True])
def test_a_loop_of_nodes_with_an_agent_in_one_names_the_nodes(simulate, model, uses_tool):
    def script(request):
        asks = uses_tool and request["messages"][-1]["role"] == "user"
        return Say("", calls=[("query", {"sql": "x"})]) if asks else Say("Twelve rows.")

    model.script = script
    query = tool("query", description="Runs SQL.")(lambda sql: "12")
    agent = create_agent(chat(model), [query], name="clerk")

    def draft(state):
        return {"report": agent.invoke({"messages": "go"})["messages"][-1].content}

    builder = StateGraph(State).add_sequence([draft, ("judge", lambda _: {})])
    graph = builder.add_edge(START, "draft").add_edge("judge", "draft").compile()
    with pytest.raises(StallError, match="Livelock") as stopped:
        graph.invoke({}, in_lockstep(simulate(on_stall="abort"), recursion_limit=100))
    assert sorted(stopped.value.incident.cycle) == ["draft", "judge"]


def test_agents_that_hand_off_to_each_other_for_ever_are_a_livelock(simulate):
    def agent(other):
        def hand_off(state):
            return Command(graph=Command.PARENT, goto=other, update={"messages": [("ai", "yours")]})

        return line_of(MessagesState, hand_off)

    builder = (
        StateGraph(MessagesState)
        .add_node("sales", agent("support"))
        .add_node("support", agent("sales"))
    )
    with pytest.raises(StallError) as stopped:
        builder.add_edge(START, "sales").compile().invoke(
            {"messages": "hi"}, in_lockstep(simulate(on_stall="abort"))
        )
    assert sorted(stopped.value.incident.cycle) == ["sales", "support"]


def test_a_stream_that_repeats_itself_is_a_livelock(watch, model):
    model.play(
        Say("I am sorry, let me think about that once more before I answer. " * 200, gap=0.001)
    )
    agent = create_agent(ChatOpenAI(model="m", base_url=model.url, api_key="k", streaming=True))
    with pytest.raises(StallError, match="streams the same text"):
        agent.invoke({"messages": "go"}, config(watch(on_stall="abort")))


def test_a_join_that_never_fires_is_a_warning_given_once(watch):
    builder = StateGraph(State).add_edge(START, "a")
    for name in ("a", "b", "publish"):
        builder.add_node(name, lambda _: {})
    builder.add_edge(["a", "b"], "publish")
    dog = watch(on_stall="abort")
    for _ in range(3):
        builder.compile().invoke({}, config(dog))
    [incident] = dog.opened
    assert (incident.kind, incident.priority) == ("dead_end", 4)
    assert incident.culprits[0].detail == "got a, but never b"


@pytest.mark.parametrize("call", ["graph.invoke(*given)", "asyncio.run(graph.ainvoke(*given))"])
def test_a_branch_or_tool_that_cannot_be_interrupted_is_retried_beside_it(tmp_path, call):
    source = f"""
        import asyncio, queue
        from langchain_core.messages import AIMessage
        from langchain_core.tools import tool
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode
        from stallwatch_langgraph import StallwatchCallback
        never, calls = queue.SimpleQueue(), []
        def once(name):
            calls.append(name)
            return never.get() if name != "fine" and calls.count(name) == 1 else name
        builder = StateGraph(MessagesState).add_edge(START, "node").add_edge(START, "tools")
        builder.add_node("node", lambda _: {{"messages": once("node")}})
        builder.add_node(ToolNode([tool("once", description="?")(once)]))
        asks = [{{"name": "once", "args": {{"name": n}}, "id": n}} for n in ("tool", "fine")]
        graph = builder.compile()
        state = {{"messages": AIMessage("", tool_calls=asks)}}
        given = state, {{"callbacks": [StallwatchCallback()]}}
        print(sorted(m.content for m in {call}["messages"]), sorted(calls))
    """
    done = run_program(
        tmp_path,
        source,
        env={"STALLWATCH_BUDGETS": '{"node": 1, "once": 1}', "STALLWATCH_ON_STALL": "retry"},
    )
    assert (
        done.stdout == "['', 'fine', 'node', 'tool'] ['fine', 'node', 'node', 'tool', 'tool']\n"
    ), done.stderr
    assert done.returncode == 0


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_chain_can_be_aborted_and_the_next_call_is_untouched(watch, mode):
    chain = RunnableLambda(lambda text: text or hang()) | RunnableLambda(str.upper)
    with pytest.raises(StallError):
        run(chain, "", config(watch(stall_after=LIMIT, on_stall="abort")), mode)
    assert run(chain, "a", {}, mode) == "A"


def test_a_retried_node_keeps_its_answers_subgraphs_and_tasks(watch):
    ran = []
    pay = task(lambda: ran.append("pay"), name="pay")
    inner = line_of(State, ("mail", lambda _: ran.append("mail")))

    def order(state):
        answer = interrupt("ok?")
        pay().result()
        inner.invoke({})
        ran.append("order")
        return {"report": answer if ran.count("order") > 1 else hang()}

    graph = line_of(State, order, checkpointer=InMemorySaver())
    options = config(watch(stall_after=LIMIT, on_stall="retry"), configurable={"thread_id": "1"})
    graph.invoke({}, options)
    assert graph.invoke(Command(resume="yes"), options)["report"] == "yes"
    assert ran == ["pay", "mail", "order", "order"]


def test_a_node_whose_router_hangs_is_not_run_again(watch):
    ran = []
    builder = StateGraph(State).add_node("a", lambda _: ran.append(1)).add_edge(START, "a")
    graph = builder.add_conditional_edges("a", lambda _: hang()).compile()
    with pytest.raises(StallError):
        graph.invoke({}, config(watch(stall_after=LIMIT, on_stall="retry")))
    assert ran == [1]


def test_a_graph_inside_the_users_own_run_needs_no_line_and_no_import(tmp_path):
    source = """
        import stallwatch, threading
        watchdog = stallwatch.Watchdog(budgets={"checkpoint write": 1}, on_stall="abort")
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, MessagesState, StateGraph
        class Stuck(InMemorySaver):
            def put(self, *args):
                threading.Event().wait()
        builder = StateGraph(MessagesState).add_node("n", lambda _: None).add_edge(START, "n")
        graph = builder.compile(name="inner", checkpointer=Stuck())
        with watchdog.run("outer"):
            graph.invoke({"messages": []}, {"thread_id": "1"})
    """
    done = run_program(tmp_path, source)
    assert done.incidents[0]["culprits"][0]["path"] == ["outer", "inner", "checkpoint write"]
    assert "StallError" in done.stderr
