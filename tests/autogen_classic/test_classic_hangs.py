import asyncio
import itertools
import threading
from types import SimpleNamespace

import autogen
import pytest
from autogen.cache.in_memory_cache import InMemoryCache
from autogen.coding import LocalCommandLineCodeExecutor

from stallwatch import Recover, StallError
from stallwatch_autogen import watch as watched
from support import line_with, scripts, until
from support.classic import NEVER, assistant, llm, manager_of, pair, replying
from support.model_server import Call, ModelServer, Say
from support.scripts import ahang, hang, silence, until_told


@pytest.fixture(params=["sync", "async"])
def chat(request):
    def start(sender, recipient, **options):
        options = {"message": "Go.", "silent": True, **options}
        if request.param == "sync":
            return sender.initiate_chat(recipient, **options)
        return asyncio.run(sender.a_initiate_chat(recipient, **options))

    return start


def charge(amount: int) -> str:
    hang()


async def acharge(amount: int) -> str:
    await ahang()


@pytest.mark.parametrize(("tool", "line"), [(charge, "hang"), (acharge, "ahang")])
def test_the_model_is_told_of_a_hung_tool(skip_ahead, model, chat, tool, line):
    model.script = until_told(Call(tool.__name__, amount=30), "Unconfirmed.")
    user, clerk = pair(model, tool)
    watchdog = skip_ahead(on_stall="recover")
    assert chat(watched(user, watchdog), clerk).summary == "Unconfirmed."
    [incident] = watchdog.opened
    [culprit] = incident.culprits
    assert culprit.path == ["chat", "user", "clerk", tool.__name__]
    assert culprit.where.endswith(line_with(line, scripts.__file__))
    assert len(model.requests) == 2


def test_an_aborted_chat_can_go_on(skip_ahead, model, chat):
    model.play(Call("charge", amount=30), Say("Done."))
    user, clerk = pair(model, charge)
    with pytest.raises(StallError):
        chat(user, watched(clerk, skip_ahead(on_stall="abort")))
    assert chat(user, clerk, clear_history=False).summary == "Done."
    asked, answer, _ = model.requests[-1]["messages"][-3:]
    assert answer["tool_call_id"] == asked["tool_calls"][0]["id"]


def test_a_tools_fallback_gets_its_arguments(skip_ahead, model):
    model.play(Call("charge", amount=30), Say("Done."))
    user, clerk = pair(model, charge)
    policy = {"charge": Recover(fallback=lambda incident, given: {"owed": given["amount"]})}
    watched(user, skip_ahead(on_stall=policy)).initiate_chat(clerk, message="Go.")
    assert model.requests[-1]["messages"][-1]["content"] == '{"owed": 30}'


def test_only_the_hung_model_call_is_made_again(skip_ahead, model, chat):
    mails = []

    def mail(to: str) -> str:
        mails.append(to)
        return "Sent."

    model.play(Call("mail", to="desk"), silence, Say("It is sent."))
    user, clerk = pair(model, mail)
    watchdog = skip_ahead(on_stall="retry")
    assert (chat(watched(user, watchdog), clerk).summary, mails) == ("It is sent.", ["desk"])
    [culprit] = watchdog.opened[0].culprits
    assert (culprit.path, culprit.blocked_on) == (["chat", "clerk", "gpt-4o-mini"], "http")


def test_concurrent_turns_of_one_agent_keep_their_own_model_calls(skip_ahead, model):
    model.script = lambda r: silence if r["messages"][-1]["content"] == "b" else Say("Hi.")
    watchdog = skip_ahead(on_stall="abort")
    clerk = watched(assistant(model), watchdog, run_id=lambda message: message["content"])

    async def ask():
        turns = (clerk.a_generate_reply([{"role": "user", "content": text}]) for text in "abc")
        return await asyncio.gather(*turns, return_exceptions=True)

    a, b, c = asyncio.run(ask())
    assert (a, c, b.incident.run_id) == ("Hi.", "Hi.", "b")
    assert b.incident.culprits[0].path == ["clerk", "gpt-4o-mini"]


def test_the_next_model_of_a_config_list_takes_over(skip_ahead, model):
    model.play(silence)
    with ModelServer(lambda request: Say("From the spare.")) as spare:
        user, clerk = pair(model)[0], assistant(model, llm_config=llm(model, spare))
        watched(user, skip_ahead(on_stall="recover"))
        assert user.initiate_chat(clerk, message="Go.").summary == "From the spare."
    assert len(model.requests) == 2


def test_a_model_that_stays_silent_ends_the_run(skip_ahead, model, chat):
    model.play(silence)
    user, clerk = pair(model)
    with pytest.raises(StallError):
        chat(watched(user, skip_ahead(on_stall="recover")), clerk)
    assert len(model.requests) == 2


def test_a_models_fallback_is_not_cached(skip_ahead, model):
    model.play(silence, Say("Real."))
    user, clerk = pair(model)
    policy = Recover(fallback=lambda incident, messages: f"No {messages[-1]['content']}")
    watched(user, skip_ahead(on_stall=policy))
    cache = InMemoryCache()
    chats = (user.initiate_chat(clerk, message="Go.", cache=cache) for _ in range(2))
    assert [each.summary for each in chats] == ["No Go.", "Real."]


@pytest.mark.parametrize("with_executor", [True, False])
def test_code_that_hangs_is_stopped_and_the_model_is_told(
    skip_ahead, model, tmp_path, with_executor
):
    config = {"work_dir": str(tmp_path), "use_docker": False}
    if with_executor:
        config = {"executor": LocalCommandLineCodeExecutor(timeout=120, work_dir=tmp_path)}
    code = "```python\nimport time\nopen('started', 'w')\ntime.sleep(100)\n```"
    model.script = until_told(Say(code), "TERMINATE")
    user = autogen.ConversableAgent("user", code_execution_config=config, **NEVER)
    watchdog = skip_ahead(on_stall="recover")
    threading.Thread(
        target=lambda: until((tmp_path / "started").exists) and watchdog.skip()
    ).start()
    history = watched(user, watchdog).initiate_chat(assistant(model), message="Go.").chat_history
    assert history[-1]["content"] == "TERMINATE"
    [culprit] = watchdog.opened[0].culprits
    assert (culprit.path[-1], culprit.blocked_on) == ("execute_code", "subprocess")


def test_a_turn_in_a_nested_chat_is_retried_alone(skip_ahead):
    drafts, tries = [], itertools.count()
    drafter = replying("drafter", lambda text: drafts.append(text) or "Draft.")
    critic = replying("critic", lambda text: "Sound." if next(tries) else hang())
    user, writer = autogen.ConversableAgent("user", **NEVER), replying("writer", str)
    inner = [{"recipient": each, "message": "Go.", "max_turns": 1} for each in (drafter, critic)]
    writer.register_nested_chats(inner, trigger=user, position=0)
    watchdog = skip_ahead(on_stall="retry")
    result = watched(user, watchdog).initiate_chat(writer, message="Go.", max_turns=1)
    assert (result.summary, len(drafts)) == ("Sound.", 1)
    assert watchdog.opened[0].culprits[0].path == ["chat", "writer", "chat", "critic"]


def test_a_sequence_of_chats_is_one_run(skip_ahead):
    user, first = autogen.ConversableAgent("user", **NEVER), replying("first", str)
    recipients = first, replying("second", lambda text: hang())
    watched(first, skip_ahead(on_stall="abort"))
    with pytest.raises(StallError) as raised:
        user.initiate_chats(
            [{"recipient": r, "message": "Go.", "max_turns": 1} for r in recipients]
        )
    assert raised.value.incident.culprits[0].path == ["chats", "chat", "second"]


def test_a_hung_choice_of_speaker_gets_its_fallback(skip_ahead, chat):
    agents = [replying(name, lambda text, name=name: name) for name in ("ann", "bob", "cy")]
    manager = manager_of(*agents, method=lambda last, group: hang(), rounds=2)
    watchdog = skip_ahead(on_stall=Recover(fallback=lambda *_: "cy"))
    chat(agents[0], watched(manager, watchdog))
    assert manager.groupchat.messages[-1]["content"] == "cy"
    assert watchdog.opened[0].culprits[0].path == ["chat_manager", "select_speaker"]


def test_the_model_that_chooses_a_speaker_is_retried(skip_ahead, model, chat):
    model.play(silence, Say("cy"))
    agents = [replying(name, lambda text, name=name: name) for name in ("ann", "bob", "cy")]
    manager = manager_of(*agents, method="auto", rounds=2, llm_config=llm(model))
    watchdog = skip_ahead(on_stall="recover")
    watched(manager.groupchat, watchdog)
    chat(agents[0], manager)
    assert manager.groupchat.messages[-1]["content"] == "cy"
    assert watchdog.opened[0].culprits[0].path == ["chat_manager", "select_speaker", "gpt-4o-mini"]


def test_a_nested_chat_that_needs_its_callers_lock_is_a_deadlock(watch):
    lock = threading.Lock()

    def review(text):
        with lock:
            return "Sound."

    def write(text):
        with lock:
            return writer.initiate_chat(replying("critic", review), message=text, max_turns=1)

    writer, watchdog = replying("writer", write), watch(stall_after=600)
    args = [{"role": "user", "content": "Go."}]
    threading.Thread(
        target=watched(writer, watchdog).generate_reply, args=[args], daemon=True
    ).start()
    incident = watchdog.wait_for()
    assert (incident.kind, incident.culprits[0].path[-1]) == ("deadlock", "critic")


def search(query: str) -> str:
    return "No results."


def test_a_note_ends_a_loop_and_stays_out_of_the_history(watch, model, chat):
    model.script = until_told(Call("search", query="Norvik"))
    user, clerk = pair(model, search)
    watchdog = watch(on_stall="recover")
    result = chat(watched(user, watchdog), clerk)
    assert result.summary == "I give up."
    assert "[stallwatch]" not in str(result.chat_history)
    assert model.requests[-1]["messages"][-1]["role"] == "tool"
    assert "clerk keeps calling search" in watchdog.wait_for().summary


def test_a_model_client_of_the_users_own_is_watched(watch):
    class Own:
        def __init__(self, config):
            pass

        def create(self, params):
            told = "[stallwatch]" in params["messages"][-1]["content"]
            return SimpleNamespace(id="1", text="TERMINATE" if told else "Your message was empty.")

        def message_retrieval(self, response):
            return [response.text]

        def cost(self, response):
            return 0.0

        def get_usage(self, response):
            counts = dict.fromkeys(
                ("prompt_tokens", "completion_tokens", "total_tokens", "cost"), 0
            )
            return {**counts, "model": "own"}

    config = {"config_list": [{"model": "own", "model_client_cls": "Own"}], "cache_seed": None}
    clerk = autogen.ConversableAgent("clerk", llm_config=config, **NEVER)
    clerk.register_model_client(Own)
    user = watched(autogen.ConversableAgent("user", **NEVER), watch(on_stall="recover"))
    assert user.initiate_chat(clerk, message="Go.").chat_history[-1]["content"] == "TERMINATE"


def test_a_made_up_tools_name_is_private(watch, model):
    model.play(Call("swordfish", query="x"))
    user, clerk = pair(model, search)
    with pytest.raises(StallError) as raised:
        watched(user, watch(on_stall="abort")).initiate_chat(clerk, message="Go.", silent=True)
    assert "unknown tool" in str(raised.value)
    assert "swordfish" not in repr(raised.value.incident)


@pytest.mark.parametrize("method", ["round_robin", "auto"])
def test_a_group_that_only_thanks_is_a_livelock(watch, model, method):
    names = itertools.cycle(["bob", "cy", "ann"])
    selects = lambda request: "select the next role" in str(request["messages"])  # noqa: E731
    model.script = lambda r: Say(next(names) if selects(r) else "Thank you all!", delay=0.01)
    agents = [assistant(model, name) for name in ("ann", "bob", "cy")]
    manager = manager_of(*agents, method=method, llm_config=llm(model))
    with pytest.raises(StallError) as raised:
        watched(agents[0], watch(on_stall="abort")).initiate_chat(manager, message="Go.")
    incident = raised.value.incident
    assert (incident.kind, sorted(incident.cycle)) == ("livelock", ["ann", "bob", "cy"])


def test_a_loop_after_a_plain_send_is_found(watch, model):
    model.play(Say("Your message was empty.", delay=0.01))
    user, clerk = autogen.ConversableAgent("user", **NEVER), assistant(model)
    user.reply_at_receive[clerk] = clerk.reply_at_receive[user] = True  # as after a first chat
    with pytest.raises(StallError, match="Livelock"):
        user.send("Go.", watched(clerk, watch(on_stall="abort")))


@pytest.mark.parametrize("cap", [{"model_calls": 5}, {"tool_calls": 5}, {"tokens": 10}])
def test_a_cap_ends_a_chat_that_is_always_new(watch, model, chat, cap):
    def read(page: int) -> str:
        return f"Page {page}"

    model.script = lambda request: Call("read", page=len(request["messages"]))
    user, clerk = pair(model, read)
    with pytest.raises(StallError) as raised:
        chat(watched(user, watch(caps=cap, on_stall="abort")), clerk)
    assert raised.value.incident.kind == "runaway"
