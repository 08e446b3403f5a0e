import asyncio
import queue
import threading
from contextlib import suppress
from dataclasses import make_dataclass
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as built_in
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ToolRetryMiddleware,
)
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import create_model

from stallwatch import Recover, StallError
from support.graphs import MODES, chat, config, line_of, run
from support.model_server import Call, ModelServer, Refusal, Say, Silence

LIMIT = 1.0
ASK = {"messages": "Pay the bill."}


class State(TypedDict, total=False):
    doc: str
    review: str


def hang():
    threading.Event().wait()


def hung_tool(calls, wait=hang):
    @tool
    def charge(amount: int) -> str:
        """Charge the card."""
        calls.append(amount)
        return wait()

    return charge


def mailer(mails):
    @tool
    def send_mail(to: str) -> str:
        """Send a mail."""
        mails.append(to)
        return "sent"

    return send_mail


def strictly(script):
    """Providers refuse a history in which a tool call has no reply, or has two."""

    def answer(request):
        asked = [call["id"] for m in request["messages"] for call in m.get("tool_calls") or []]
        answered = [m["tool_call_id"] for m in request["messages"] if m["role"] == "tool"]
        return script(request) if sorted(asked) == sorted(answered) else Refusal(400)

    return answer


def until_told(first):
    return strictly(lambda request: Say("unconfirmed") if "[stallwatch]" in str(request) else first)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wait", [hang, queue.SimpleQueue().get], ids=["stopped", "abandoned"])
def test_the_model_is_told_of_a_hung_tool_and_finishes_its_answer(watch, model, mode, wait):
    dog, charges = watch(stall_after=LIMIT, on_stall="recover"), []
    model.script = until_told(Call("charge", amount=30))
    agent = create_agent(chat(model), [hung_tool(charges, wait)])
    *_, note, answer = run(agent, ASK, config(dog), mode)["messages"]
    assert (answer.content, note.status, charges) == ("unconfirmed", "error", [30])
    resolved = dog.wait_for("resolved")
    assert resolved.all_clear
    assert resolved.actions[-1] == "told the model that charge was stopped"


@pytest.mark.parametrize("wait", [hang, queue.SimpleQueue().get], ids=["stopped", "abandoned"])
def test_middleware_that_retries_tools_does_not_run_a_stopped_one_again(watch, model, wait):
    dog, charges = watch(stall_after=LIMIT, on_stall="recover"), []
    model.script = until_told(Call("charge", amount=30))
    middleware = [ToolRetryMiddleware(initial_delay=0)]
    agent = create_agent(chat(model), [hung_tool(charges, wait)], middleware=middleware)
    assert (agent.invoke(ASK, config(dog))["messages"][-1].content, charges) == (
        "unconfirmed",
        [30],
    )


def test_a_model_that_keeps_calling_a_hung_tool_is_stopped_in_the_end(watch, model):
    dog, charges = watch(stall_after=LIMIT, on_stall="recover"), []
    model.script = lambda request: Call("charge", amount=len(request["messages"]))
    with pytest.raises(StallError):
        create_agent(chat(model), [hung_tool(charges)]).invoke(ASK, config(dog))
    assert 2 <= len(charges) <= 6  # as a loop, or at the bound on notes


@pytest.mark.parametrize("stuck", ["node", "model"])
def test_an_agent_that_is_used_as_a_tool_is_stopped_and_its_caller_told(watch, model, stuck):
    dog = watch(stall_after=LIMIT, on_stall="recover")
    model.script = until_told(Call("research"))
    with ModelServer(lambda request: Silence()) as silent:
        work = hang if stuck == "node" else lambda: chat(silent).invoke("?")
        inner = line_of(State, ("dig", lambda state: work()))
        research = tool("research", description="Research.")(lambda: inner.invoke({}))
        result = create_agent(chat(model), [research]).invoke(ASK, config(dog))
    assert result["messages"][-1].content == "unconfirmed"


def test_a_tool_that_the_nodes_own_code_calls_gets_no_note_as_its_result(watch):
    dog, charges = watch(stall_after=LIMIT, on_stall="recover"), []
    graph = line_of(State, ("pay", lambda _: {"doc": hung_tool(charges).invoke({"amount": 1})}))
    with pytest.raises(StallError):
        graph.invoke({}, config(dog))
    resolved = dog.wait_for("resolved")
    assert (charges, resolved.all_clear, dog.having("escalated")) == ([1], False, [])
    assert str(resolved).startswith("Run stopped after ")


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("by", ["with_fallbacks", "middleware"])
@pytest.mark.parametrize("policy", ["recover", "retry"])
def test_a_fallback_model_takes_over_once_the_retry_is_used_up(watch, model, mode, by, policy):
    dog = watch(stall_after=LIMIT, on_stall=policy)
    model.play(Silence())
    with ModelServer(lambda request: Say("spare")) as spare:
        if by == "middleware":
            agent = create_agent(chat(model), middleware=[ModelFallbackMiddleware(chat(spare))])
        else:
            agent = create_agent(chat(model).with_fallbacks([chat(spare)]))
        assert run(agent, ASK, config(dog), mode)["messages"][-1].content == "spare"
    assert (len(model.requests), dog.wait_for("resolved").all_clear) == (2, True)
    assert dog.having("escalated") == []


@pytest.mark.parametrize("mode", MODES)
def test_with_no_fallback_model_the_run_is_aborted(watch, model, mode):
    dog = watch(stall_after=LIMIT, on_stall="recover")
    model.play(Silence())
    with pytest.raises(StallError) as stopped:
        run(create_agent(chat(model)), ASK, config(dog), mode)
    assert (type(stopped.value), len(model.requests)) == (StallError, 2)
    assert "used up" in dog.wait_for("escalated").outcome
    assert dog.wait_for("resolved").stopped


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("retries", [0, 1])
def test_a_nodes_fallback_replaces_the_node_and_not_its_model(watch, model, mode, retries):
    policy = Recover(retries=retries, fallback=lambda _, state: {"review": f"no {state['doc']}"})
    dog = watch(stall_after=LIMIT, on_stall={"review": policy})
    model.play(Silence())
    graph = line_of(State, ("review", lambda state: {"review": chat(model).invoke("?").content}))
    assert run(graph, {"doc": "d"}, config(dog), mode)["review"] == "no d"
    assert len(model.requests) == 1 + retries


def test_a_fallback_for_all_tools_leaves_the_model_to_its_own_policy(watch, model):
    policies = {"kind:tool": Recover(fallback=lambda *_: "no answer"), "kind:model": "retry"}
    dog = watch(stall_after=LIMIT, on_stall=policies)
    model.play(Silence(), Call("charge", amount=1), Say("done"))
    messages = create_agent(chat(model), [hung_tool([])]).invoke(ASK, config(dog))["messages"]
    assert [each.content for each in messages[-2:]] == ["no answer", "done"]


@pytest.mark.parametrize("kept_by", ["nothing", "task", "subgraph"])
def test_a_node_is_retried_after_a_tool_only_if_that_result_is_kept(watch, kept_by):
    dog, mails, tries = watch(stall_after=LIMIT, on_stall="retry"), [], []

    def mail(state=None):
        return {"doc": mailer(mails).invoke({"to": "bob"})}

    kept = {
        "nothing": mail,
        "task": lambda: task(mail)().result(),
        "subgraph": lambda: line_of(State, mail).invoke({}),
    }

    @entrypoint(checkpointer=InMemorySaver())
    def transfer(_):
        kept[kept_by]()
        tries.append(1)
        return hang() if len(tries) == 1 else "done"

    options = config(dog, configurable={"thread_id": "1"})
    if kept_by == "nothing":
        with pytest.raises(StallError):
            transfer.invoke({}, options)
    else:
        assert transfer.invoke({}, options) == "done"
    assert mails == ["bob"]


@pytest.mark.parametrize("mode", MODES)
def test_a_retried_node_gets_a_finished_tools_reply_under_the_new_calls_id(watch, mode):
    mails, replies = [], []
    send = mailer(mails)

    def notify(state):
        call = {"type": "tool_call", "name": send.name, "args": {"to": "bob"}}
        replies.append(send.invoke({**call, "id": str(len(replies))}))
        return hang() if len(replies) == 1 else {"doc": "done"}

    options = config(watch(stall_after=LIMIT, on_stall="retry"))
    assert run(line_of(State, notify), {}, options, mode) == {"doc": "done"}
    assert [(each.tool_call_id, each.content) for each in replies] == [("0", "sent"), ("1", "sent")]
    assert mails == ["bob"]


def test_a_tool_that_has_had_a_persons_answer_is_not_left_out_of_a_retry(watch):
    """The node's next question would get that answer."""
    ask, answers = tool("ask", description="Ask.")(lambda: interrupt("mail?")), []

    def decide(state):
        ask.invoke({})
        answers.append(interrupt("pay?"))
        hang()

    graph = line_of(State, decide, checkpointer=InMemorySaver())
    options = config(watch(stall_after=LIMIT, on_stall="retry"), configurable={"thread_id": "1"})
    graph.invoke({}, options)
    graph.invoke(Command(resume="yes"), options)
    with pytest.raises(StallError):
        graph.invoke(Command(resume="no"), options)
    assert answers == ["no"]


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_tool_is_not_retried_for_a_listener_that_hangs_on_its_result(watch, mode):
    class Audit(BaseCallbackHandler):
        def on_tool_end(self, *_, **__):
            hang()

    send = mailer(mails := []).with_config(callbacks=[Audit()]) | (lambda _: {})
    graph = line_of(State, ("notify", (lambda _: {"to": "bob"}) | send))
    with pytest.raises(StallError):
        run(graph, {}, config(watch(stall_after=LIMIT, on_stall="retry")), mode)
    assert mails == ["bob"]


def test_a_sync_listener_that_hangs_in_an_async_run_is_stopped_too(watch, model):
    """LangChain shields it, and its thread would keep `asyncio.run` from ending."""
    ended = []

    class Audit(BaseCallbackHandler):
        def on_llm_end(self, *_, **__):
            try:
                hang()
            finally:
                ended.append(True)

    agent = create_agent(chat(model, callbacks=[Audit()]))
    with pytest.raises(StallError):
        run(agent, ASK, config(watch(stall_after=LIMIT, on_stall="abort")), "ainvoke")
    assert ended == [True]


def test_a_nodes_own_retry_policy_does_not_run_it_again_while_it_is_being_stopped(watch):
    started = []
    builder = StateGraph(State).add_edge(START, "pay")
    policy = RetryPolicy(retry_on=Exception, initial_interval=0, jitter=False)
    builder.add_node("pay", lambda _: started.append(1) or hang(), retry_policy=policy)
    with pytest.raises(StallError):
        builder.compile().invoke({}, config(watch(stall_after=LIMIT, on_stall="abort")))
    assert started == [1]


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_what_a_stopped_node_returns_is_not_in_its_checkpoint(watch, mode):
    tries = []

    def fetch(state):
        tries.append(interrupt("go?"))
        with suppress(Exception):
            return {"doc": hang() if len(tries) == 1 else "whole"}
        return {"doc": "cut"}

    graph = line_of(State, fetch, checkpointer=InMemorySaver())
    options = config(watch(stall_after=LIMIT, on_stall="abort"), configurable={"thread_id": "1"})
    run(graph, {}, options, mode)
    with pytest.raises(StallError):
        run(graph, Command(resume="yes"), options, mode)
    assert (run(graph, None, options, mode), tries) == ({"doc": "whole"}, ["yes"] * 2)


def test_a_tool_node_that_handles_errors_keeps_the_note_and_not_the_alert(watch, model):
    dog, mails = watch(stall_after=LIMIT, on_stall="abort"), []
    model.play(Say(calls=[("charge", {"amount": 30}), ("send_mail", {"to": "bob"})]))
    ask = "ask", lambda state: {"messages": chat(model).invoke(state["messages"])}
    tools = ToolNode([hung_tool([]), mailer(mails)], handle_tool_errors=True)
    graph = line_of(MessagesState, ask, tools, checkpointer=InMemorySaver())
    options = config(dog, configurable={"thread_id": "1"})
    with pytest.raises(StallError, match="has made no progress"):
        graph.invoke(ASK, options)
    *_, note, sent = graph.invoke(None, options)["messages"]
    assert ("[stallwatch]" in note.content, "Run id" in note.content) == (True, False)
    assert (sent.content, mails) == ("sent", ["bob"])


@pytest.mark.skipif(not hasattr(built_in, "ModelRetryMiddleware"), reason="a newer LangChain's")
def test_middleware_that_answers_with_a_models_error_shows_the_user_no_alert(watch, model):
    model.play(Silence())
    agent = create_agent(chat(model), middleware=[built_in.ModelRetryMiddleware(max_retries=0)])
    state = agent.invoke(ASK, config(watch(stall_after=LIMIT, on_stall="recover")))
    assert state["messages"][-1].content.endswith("did not answer in time and was stopped.")


def test_an_async_node_rolls_back_as_it_would_for_a_timeout(watch):
    events = []

    async def transfer(state):
        try:
            events.append("debit")
            await asyncio.sleep(0 if "rollback" in events else 3600)
        except Exception:
            await asyncio.sleep(0)
            events.append("rollback")
            raise
        return {"doc": "done"}

    options = config(watch(stall_after=LIMIT, on_stall="retry"))
    assert run(line_of(State, transfer), {}, options, "ainvoke") == {"doc": "done"}
    assert events == ["debit", "rollback", "debit"]


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("then", ["new turn", "resume"])
def test_a_thread_is_usable_after_an_abort_inside_a_tool(watch, model, mode, then):
    dog, charges, mails = watch(stall_after=LIMIT, on_stall="abort"), [], []
    both = Say(calls=[("charge", {"amount": 30}), ("send_mail", {"to": "bob"})])
    model.script = strictly(lambda request: both if len(request["messages"]) == 1 else Say("done"))
    tools = [hung_tool(charges, lambda: hang() if len(charges) == 1 else "paid"), mailer(mails)]
    agent = create_agent(chat(model), tools, checkpointer=InMemorySaver())
    options = config(dog, configurable={"thread_id": "1"})
    with pytest.raises(StallError):
        run(agent, ASK, options, mode)
    given = None if then == "resume" else {"messages": "Well?"}
    messages = run(agent, given, options, mode)["messages"]
    replies = {each.name: each.content[:12] for each in messages if each.type == "tool"}
    assert replies == {"charge": "paid" if given is None else "[stallwatch]", "send_mail": "sent"}
    assert (messages[-1].content, mails) == ("done", ["bob"])
    unwatched = {"configurable": {"thread_id": "1"}}
    assert agent.invoke({"messages": "And now?"}, unwatched)["messages"][-1].content == "done"


@pytest.mark.parametrize("kind", ["pydantic", "dataclass", "list"])
def test_a_new_turn_of_any_kind_of_state_gets_the_missing_replies(watch, model, kind):
    schema = history = Annotated[list, add_messages]
    if kind != "list":
        made = make_dataclass("Chat", [("messages", history)])
        schema = made if kind == "dataclass" else create_model("Chat", messages=(history, ...))

    def ask(state):
        reply = chat(model).invoke(getattr(state, "messages", state))
        return [reply] if kind == "list" else {"messages": [reply]}

    def turn(text):
        return graph.invoke([text] if kind == "list" else schema(messages=[text]), options)

    model.script = until_told(Call("charge", amount=30))
    tools = "tools", lambda _: hang() if len(model.requests) == 1 else None
    graph = line_of(schema, ask, tools, checkpointer=InMemorySaver())
    options = config(watch(stall_after=LIMIT, on_stall="abort"), configurable={"thread_id": "1"})
    with pytest.raises(StallError):
        turn("Pay the bill.")
    turn("Well?")
    assert [each["role"] for each in model.requests[1]["messages"]][2:] == ["tool", "user"]
