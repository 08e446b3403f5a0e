import asyncio
import inspect
import json
import subprocess
import sys
import uuid

import agent_framework as af
import pytest

from stallwatch import Recover, StallError
from stallwatch_autogen import watch as watched
from support import line_with, run_program, scripts
from support.framework import agent, finish
from support.model_server import Call, Refusal, Say
from support.scripts import ahang, hang, silence, until_told

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def charge(amount: int) -> str:
    hang()


async def acharge(amount: int) -> str:
    await ahang()


def search(query: str) -> str:
    return "No results."


@both_ways
@pytest.mark.parametrize(("tool", "line"), [(charge, "hang"), (acharge, "ahang")])
async def test_the_model_is_told_of_a_hung_tool(skip_ahead, model, stream, tool, line):
    calls = Say(calls=[(tool.__name__, {"amount": 30}), ("search", {"query": "x"})][::-1])
    model.script = until_told(calls, "Unconfirmed.")
    watchdog = skip_ahead(on_stall="recover")
    clerk = watched(agent(model, tool, search), watchdog)
    assert (await finish(clerk, stream, "Go.")).text == "Unconfirmed."
    [culprit] = watchdog.opened[0].culprits
    assert culprit.path == ["clerk", tool.__name__]
    assert culprit.where.endswith(line_with(line, scripts.__file__))


@both_ways
async def test_an_aborted_session_can_go_on(skip_ahead, model, stream):
    model.play(Call("acharge", amount=30), Say("Done."))
    clerk = watched(agent(model, acharge), skip_ahead(on_stall="abort"))
    session = clerk.create_session()
    with pytest.raises(StallError) as raised:
        await finish(clerk, stream, "Go.", session=session)
    assert raised.value.incident.ids == {"session_id": session.session_id}
    assert (await finish(clerk, stream, "Again.", session=session)).text == "Done."
    assert not any(message.get("tool_calls") for message in model.requests[-1]["messages"])


def stopping_after(text):
    def reply(exchange):
        exchange.start_stream()
        exchange.send_delta({"role": "assistant", "content": text})
        silence(exchange)

    return reply


@pytest.mark.parametrize(("stream", "reply"), [(False, silence), (True, stopping_after(""))])
async def test_only_the_hung_model_call_is_made_again(skip_ahead, model, stream, reply):
    model.play(Call("search", query="x"), reply, Say("Not found."))
    watchdog = skip_ahead(on_stall="recover")
    clerk = watched(agent(model, search), watchdog)
    assert (await finish(clerk, stream, "Go.")).text == "Not found."
    assert model.requests[1] == model.requests[2]
    [culprit] = watchdog.opened[0].culprits
    assert (culprit.path, culprit.blocked_on) == (["clerk", "gpt-4o-mini"], "http")


async def test_a_stream_that_has_sent_text_is_not_repeated(skip_ahead, model):
    model.play(stopping_after("Half an"))
    clerk = watched(agent(model), skip_ahead(on_stall="recover"))
    with pytest.raises(StallError):
        await finish(clerk, True, "Go.")
    assert len(model.requests) == 1


async def test_middleware_can_turn_to_another_model(skip_ahead, model):
    @af.chat_middleware
    async def spare(context, call_next):
        try:
            await call_next()
        except TimeoutError:
            context.result = af.ChatResponse(messages=[af.Message("assistant", ["Spare."])])

    model.play(silence)
    clerk = agent(model, middleware=[spare])
    watched(clerk, skip_ahead(on_stall="recover"))
    assert ((await clerk.run("Go.")).text, len(model.requests)) == ("Spare.", 2)


@both_ways
@pytest.mark.parametrize("name", ["gpt-4o-mini", "clerk"])
async def test_a_fallback_gives_the_reply(skip_ahead, model, stream, name):
    model.play(silence)
    policy = {name: Recover(fallback=lambda incident, given: "Later.")}
    clerk = watched(agent(model), skip_ahead(on_stall=policy))
    assert (await finish(clerk, stream, "Go.")).text == "Later."


@both_ways
async def test_a_note_ends_a_loop_and_stays_out_of_the_history(watch, model, stream):
    model.script = until_told(Call("search", query="Norvik"))
    watchdog = watch(on_stall="recover")
    response = await finish(watched(agent(model, search), watchdog), stream, "Go.")
    assert response.text == "I give up."
    assert "[stallwatch]" not in response.to_json()
    assert model.requests[-1]["messages"][-1]["role"] == "tool"
    assert "clerk keeps calling search" in watchdog.wait_for().summary


async def test_an_agent_used_as_a_tool_is_stopped_and_its_caller_told(watch, model):
    boss_script = until_told(Call("scout", task="Look."))
    looping = Say(calls=[("search", {"query": "x"})], delay=0.01)
    is_scout = lambda request: request["tools"][0]["function"]["name"] == "search"  # noqa: E731
    model.script = lambda request: looping if is_scout(request) else boss_script(request)
    boss = agent(model, agent(model, search, name="scout").as_tool())
    assert (await watched(boss, watch(on_stall="recover")).run("Go.")).text == "I give up."


@pytest.mark.parametrize("cap", [{"model_calls": 5}, {"tool_calls": 5}, {"tokens": 10}])
async def test_a_cap_ends_a_run_that_is_always_new(watch, model, cap):
    def read(page: int) -> str:
        return f"Page {page}"

    model.script = lambda request: Call("read", page=len(request["messages"]))
    with pytest.raises(StallError) as raised:
        await watched(agent(model, read), watch(caps=cap, on_stall="abort")).run("Go.")
    assert raised.value.incident.kind == "runaway"


async def test_a_streams_tokens_count(watch, model):
    def reply(exchange):
        exchange.start_stream()
        call = {"index": 0, "id": "1", "function": {"name": "search", "arguments": "{}"}}
        exchange.send_delta({"role": "assistant", "tool_calls": [call]}, "tool_calls")
        usage = {"prompt_tokens": 900, "completion_tokens": 200, "total_tokens": 1100}
        chunk = {**exchange.completion("chat.completion.chunk"), "choices": [], "usage": usage}
        exchange.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    model.play(reply, silence)
    clerk = watched(agent(model, search), watch(caps={"tokens": 1000}, on_stall="abort"))
    with pytest.raises(StallError, match=r"1,?100"):
        await finish(clerk, True, "Go.")


async def test_an_agent_of_the_users_own_is_watched(skip_ahead):
    class Remote(af.BaseAgent):
        async def run(self, messages=None, **options):
            await ahang()

    with pytest.raises(StallError) as raised:
        await watched(Remote(), skip_ahead(on_stall="abort")).run("Go.")
    [culprit] = raised.value.incident.culprits
    assert culprit.path == ["Remote"]
    assert culprit.where.endswith(line_with("ahang", scripts.__file__))


@both_ways
async def test_watching_changes_no_result_and_no_request(watch, model, stream, monkeypatch):
    def fail(a: int) -> str:
        raise ValueError("no")

    @af.agent_middleware
    async def passing(context, call_next):
        await call_next()

    monkeypatch.setattr("uuid.uuid4", lambda: uuid.UUID(int=1))
    watchdog, seen = watch(on_stall="recover"), []
    for mark in (lambda clerk: clerk, lambda clerk: watched(clerk, watchdog)):
        many = Say(calls=[("search", {"query": "x"})] * 12)
        model.play(Call("fail", a=1), Call("nothing"), many, Say("It is not there."))
        clerk = mark(agent(model, search, fail, middleware=[passing]))
        made = clerk.run("Go.", stream=stream)
        assert isinstance(made, af.ResponseStream) if stream else inspect.iscoroutine(made)
        pieces = [update.text async for update in made] if stream else None
        response = await (made.get_final_response() if stream else made)
        seen.append((pieces, response.text, response.usage_details, model.requests[:]))
        model.requests.clear()
    assert seen[0] == seen[1]
    assert watchdog.opened == []


@both_ways
async def test_a_models_error_reaches_the_caller(watch, model, stream):
    model.play(Refusal(400))
    with pytest.raises(af.exceptions.ChatClientException, match="refused"):
        await finish(watched(agent(model), watch()), stream, "Go.")


async def test_a_slow_reader_and_one_that_leaves_are_no_stall(simulate, model):
    model.play(Say("one two three"))
    watchdog = simulate(stall_after=10, on_stall="abort")
    async with watched(agent(model), watchdog).run("Go.", stream=True) as updates:
        await anext(updates)
        watchdog.advance(60, tick=5)
        assert (await anext(updates)).text == " two"
    assert (watchdog.opened, list(watchdog.engine.runs)) == ([], [])


@pytest.mark.parametrize("closes", [False, True])
def test_a_stream_that_is_left_is_closed_once(watch, caplog, closes):
    ended, kept = [], []

    async def updates():
        try:
            yield af.AgentResponseUpdate(contents=[af.Content.from_text("one")])
        finally:
            await asyncio.sleep(0)  # as a connection's closing does
            ended.append(True)

    class Remote(af.BaseAgent):
        def run(self, messages=None, **options):
            return af.ResponseStream(updates(), finalizer=af.AgentResponse.from_updates)

    async def main():
        kept.append(stream := watched(Remote(), watchdog).run("Go.", stream=True))
        await anext(stream)
        if closes:
            await stream.close()
        assert len(ended) == closes

    watchdog = watch()
    asyncio.run(main())
    assert (ended, caplog.messages, list(watchdog.engine.runs)) == ([True], [], [])


async def test_a_tool_that_needs_approval_ends_the_run_and_goes_on(watch, model):
    model.play(Call("search", query="x"), Say("Done."))
    watchdog = watch(on_stall="abort")
    clerk = watched(agent(model, af.tool(search, approval_mode="always_require")), watchdog)
    session = clerk.create_session()
    [request] = (await clerk.run("Go.", session=session)).user_input_requests
    approval = af.Message("user", [request.to_function_approval_response(True)])
    assert (await clerk.run(approval, session=session)).text == "Done."
    assert (model.requests[-1]["messages"][-1]["content"], watchdog.opened) == ("No results.", [])


def test_the_launcher_needs_no_line(tmp_path):
    program = """
        import asyncio
        from support.framework import agent
        from support.model_server import ModelServer
        from support.scripts import silence

        with ModelServer(lambda request: silence) as model:
            asyncio.run(agent(model).run("swordfish"))
    """
    launcher = ["-m", "stallwatch", "run", "--budgets", '{"kind:model": 3}', "--on-stall", "abort"]
    done = run_program(tmp_path, program, before=launcher)
    assert done.incidents[0]["culprits"][0]["path"] == ["clerk", "gpt-4o-mini"]
    assert "swordfish" not in str(done.incidents)


def test_check_finds_every_place():
    command = [sys.executable, "-m", "stallwatch", "check"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
    assert "Workflow._run_core" in done.stdout
    assert "unknown version" not in done.stdout
