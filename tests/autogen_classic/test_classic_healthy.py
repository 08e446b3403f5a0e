import asyncio
import inspect
import itertools
import subprocess
import sys
import uuid
from pathlib import Path

import autogen
import pytest

from stallwatch import StallError
from stallwatch_autogen import watch as watched
from support import run_program, until
from support.classic import assistant, llm, manager_of, pair, replying
from support.model_server import Call, Refusal, Say
from support.scripts import hang

only_ag2 = pytest.mark.skipif(not hasattr(autogen.ConversableAgent, "run"), reason="AG2 only")


def add(a: int, b: int) -> int:
    return a + b


def fail(a: int) -> int:
    raise ValueError("no")


def two_agents(model, mark):
    model.play(Call("add", a=1, b=2), Call("fail", a=1), Call("nothing"), Say("Three."))
    user, clerk = pair(model, add, fail)
    return mark(user).initiate_chat(clerk, message="Go.", summary_method="reflection_with_llm")


def two_async_agents(model, mark):
    model.play(Say(calls=[("add", {"a": 1, "b": 2})] * 12), Say("Three."))
    user, clerk = pair(model, add)
    return asyncio.run(mark(user).a_initiate_chat(clerk, message="Go."))


def group_with_one_speaker(model, mark):
    model.play(Say("cy"))
    pages = itertools.count()
    agents = [replying(name, lambda text: f"Page {next(pages)}") for name in ("ann", "bob", "cy")]
    manager = manager_of(*agents, method="auto", rounds=14, llm_config=llm(model))
    return agents[0].initiate_chat(mark(manager), message="Go.")


def same_answer_to_new_questions(model, mark):
    model.play(Say("Approved."))
    invoices = itertools.count()
    asker = replying("asker", lambda text: f"Invoice {next(invoices)}")
    return mark(asker).initiate_chat(assistant(model), message="Go.", max_turns=14)


def sequence(model, mark):
    model.script = lambda request: Say(request["messages"][-1]["content"].upper())
    user, clerk = pair(model)
    chats = [{"sender": mark(user), "recipient": clerk, "message": text} for text in "abc"]
    return autogen.initiate_chats(chats)[-1]


@pytest.mark.parametrize(
    "program",
    [two_agents, two_async_agents, group_with_one_speaker, same_answer_to_new_questions, sequence],
)
def test_watching_changes_no_result_and_no_request(watch, model, program, monkeypatch):
    monkeypatch.setattr("uuid.uuid4", lambda: uuid.UUID(int=1))
    watchdog, seen = watch(on_stall="recover"), []
    for mark in (lambda agent: agent, lambda agent: watched(agent, watchdog)):
        result = program(model, mark)
        seen.append((result.summary, result.chat_history, model.requests[:]))
        model.requests.clear()
    assert seen[0] == seen[1]
    assert watchdog.opened == []


def test_a_models_error_reaches_the_caller(watch, model):
    model.play(Refusal(400))
    user, clerk = pair(model)
    with pytest.raises(Exception, match="refused") as raised:
        watched(user, watch()).initiate_chat(clerk, message="Go.")
    assert type(raised.value).__name__ == "BadRequestError"


def test_a_long_chat_gets_no_deeper_for_being_watched(watch):
    depths = []
    one, other = (replying(n, lambda _: depths.append(len(inspect.stack(0))) or "Go") for n in "ab")
    one.update_max_consecutive_auto_reply(3)
    one.register_reply([autogen.Agent], lambda *_, **__: (len(depths) > 4, None))
    watched(one, watch()).initiate_chat(other, message="Go.")
    assert depths[4] - depths[2] == 4  # a send and a receive for each of two turns


@pytest.mark.parametrize("how", ["input", "subclass", "attribute", "async"])
def test_a_person_may_take_long_and_repeat_themselves(simulate, model, monkeypatch, how):
    watchdog, answers = simulate(stall_after=10, on_stall="abort"), ["exit", *["Again."] * 12]

    def answer(*prompt):
        watchdog.advance(60, tick=5)
        return answers.pop()

    kind = autogen.ConversableAgent
    if how == "subclass":
        kind = type("Person", (kind,), {"get_human_input": lambda self, prompt, **_: answer()})
    user = watched(kind("user", human_input_mode="ALWAYS"), watchdog)
    if how == "attribute":
        user.get_human_input = lambda prompt, **_: answer()
    monkeypatch.setattr("builtins.input", answer)
    if how == "async":
        asyncio.run(user.a_initiate_chat(assistant(model), message="Go."))
    else:
        user.initiate_chat(assistant(model), message="Go.")
    assert (answers, watchdog.opened) == ([], [])


def test_a_person_may_take_long_to_choose_a_speaker(simulate, monkeypatch):
    watchdog = simulate(stall_after=10, on_stall="abort")
    monkeypatch.setattr("builtins.input", lambda prompt: watchdog.advance(60, tick=5) or "3")
    agents = [replying(name, lambda text, name=name: name) for name in ("ann", "bob", "cy")]
    manager = manager_of(*agents, method="manual", rounds=2)
    agents[0].initiate_chat(watched(manager, watchdog), message="Go.")
    assert (manager.groupchat.messages[-1]["content"], watchdog.opened) == ("cy", [])


def test_a_stream_that_repeats_itself_is_a_livelock(watch, model, monkeypatch):
    # pyautogen would download a table to count the prompt's tokens.
    monkeypatch.setattr("autogen.oai.client.count_token", lambda *_: 1, raising=False)
    model.play(Say("and then the river ran down to the sea again, " * 2000, gap=0.001))
    clerk = watched(assistant(model, llm_config=llm(model)), watch(on_stall="abort"))
    clerk.client._config_list[0]["stream"] = True
    with pytest.raises(StallError, match="streams the same text"):
        clerk.generate_reply([{"role": "user", "content": "Go."}])


@only_ag2
def test_run_is_watched_on_its_own_thread(skip_ahead):
    agent = watched(replying("clerk", lambda text: hang()), skip_ahead(on_stall="abort"))
    with pytest.raises(StallError, match="clerk"):
        agent.run(message="Go.", max_turns=1, user_input=False).process()


@pytest.mark.skipif(not hasattr(autogen.ConversableAgent, "run_iter"), reason="newer AG2 only")
def test_a_slow_reader_of_run_iter_is_no_stall(simulate):
    watchdog = simulate(stall_after=10, on_stall="abort")
    for _ in watched(replying("clerk", str), watchdog).run_iter(message="Go.", max_turns=1):
        until(lambda: all(any(s.pauses for s in list(r.steps)) for r in list(watchdog.engine.runs)))
        watchdog.advance(60, tick=5)
    assert watchdog.opened == []


@only_ag2
def test_handoffs_that_go_round_are_a_livelock(watch, model):
    from autogen.agentchat import initiate_group_chat
    from autogen.agentchat.group import AgentTarget, OnCondition, StringLLMCondition
    from autogen.agentchat.group.patterns import DefaultPattern

    model.script = lambda r: Say(calls=[(r["tools"][0]["function"]["name"], {})], delay=0.01)
    sales, support = assistant(model, "sales"), assistant(model, "support")
    for agent, other in (sales, support), (support, sales):
        condition = StringLLMCondition(prompt="Always.")
        agent.handoffs.add_llm_condition(
            OnCondition(target=AgentTarget(other), condition=condition)
        )
    pattern = DefaultPattern(watched(sales, watch(on_stall="abort")), [sales, support])
    with pytest.raises(StallError) as raised:
        initiate_group_chat(pattern, "Go.", max_rounds=1000)
    assert sorted(raised.value.incident.cycle) == ["sales", "support"]


def test_the_launcher_needs_no_line(tmp_path):
    program = """
        import threading
        from support.classic import replying

        user, clerk = replying("user", str), replying("clerk", lambda _: threading.Event().wait())
        user.initiate_chat(clerk, message="swordfish")
    """
    launcher = ["-m", "stallwatch", "run", "--budgets", '{"clerk": 1}', "--on-stall", "abort"]
    done = run_program(tmp_path, program, before=launcher)
    assert done.incidents[0]["culprits"][0]["path"] == ["chat", "clerk"]
    assert "swordfish" not in str(done.incidents)


def test_no_error_sends_its_users_to_the_extra():
    with pytest.raises(ImportError, match="watch") as raised:
        from stallwatch_autogen import StallwatchIntervention  # noqa: F401
    assert "pip install" not in str(raised.value)
    with pytest.raises(TypeError, match="one of the agents"):
        watched(autogen.ChatResult())


def test_check_finds_every_place():
    command = [sys.executable, "-m", "stallwatch", "check"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
    assert "ConversableAgent.generate_reply" in done.stdout
    assert "unknown version" not in done.stdout


def test_the_example_finishes(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "autogen_classic.py"
    done = run_program(tmp_path, example.read_text())
    assert done.stdout.endswith("The payment is unconfirmed.\n")
    assert done.incidents[0]["culprits"][0]["path"][-1] == "charge_card"
