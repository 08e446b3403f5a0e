import pytest

import stallwatch
from stallwatch import SettingError, StallError, Watchdog
from stallwatch.model.caps import Caps


def crawl(dog, run, pages, takes=1.0):
    for page in range(pages):
        with run.step("gpt", agent="crawler", kind="model") as step:
            dog.advance(takes)
            step.count_tokens(1000)
        run.step("read", agent="crawler", kind="tool", input=page).call(str, page)
        dog.look()


@pytest.mark.parametrize(
    ("caps", "words"),
    [
        ({"model_calls": 10}, "10 model calls"),
        ({"tool_calls": 10}, "10 tool calls"),
        ({"tokens": 10_000}, "10,000 tokens"),
        ({"time": 10.5}, "10.5s"),
    ],
)
def test_a_run_may_reach_a_cap_and_is_reported_once_past_it(simulate, caps, words):
    dog = simulate(caps=caps)
    for _ in range(2):  # each run has its own count
        with dog.run("within") as run:
            crawl(dog, run, 10)
    assert not dog.opened
    with dog.run("beyond") as run:
        crawl(dog, run, 30)
    [incident] = dog.opened
    assert (incident.kind, incident.priority) == ("runaway", 9)
    assert incident.summary.startswith(f'Runaway: "beyond" has passed its cap of {words} (')
    assert len(dog.resolved) == 1


def test_the_alert_says_where_the_calls_went(simulate):
    dog = simulate(caps={"tokens": 5500})
    with dog.run("r") as run:
        with run.step("gpt", agent="planner", kind="model") as step:
            step.count_tokens(700)
        crawl(dog, run, 5)
    [incident] = dog.opened
    assert [(each.path[1:], each.detail) for each in incident.culprits] == [
        (["crawler", "gpt"], "5 model calls, 5,000 tokens"),
        (["planner", "gpt"], "1 model call, 700 tokens"),
        (["crawler", "read"], "5 tool calls"),
    ]


@pytest.mark.parametrize("policy", ["abort", "retry", "recover"])
def test_any_policy_but_alert_aborts_the_run(simulate, policy):
    dog = simulate(caps={"model_calls": 5}, on_stall=policy)
    with pytest.raises(StallError, match="Runaway"), dog.run("r") as run:
        crawl(dog, run, 100, takes=0)
    assert run.completed <= 12


def test_a_cap_that_is_passed_as_the_run_ends_is_reported(simulate):
    dog = simulate(caps={"tokens": 10}, on_stall="abort")
    with dog.run("r") as run, run.step("gpt", kind="model") as step:
        step.count_tokens(11)
    assert [incident.kind for incident in dog.opened] == ["runaway"]


def test_time_leaves_out_waits_for_a_person(simulate):
    dog = simulate(caps={"time": "1m"})
    with dog.run("r") as run, run.step("work"):
        dog.advance(40, tick=1)
        with stallwatch.waiting_for_human():
            dog.advance(600, tick=10)
        dog.advance(19, tick=1)
        assert not dog.opened
        dog.advance(2, tick=1)
        [incident] = dog.opened
    assert incident.culprits[0].path == ["r", "work"]


def test_a_run_that_only_waits_for_other_runs_uses_no_time(simulate):
    dog = simulate(caps={"time": "1m"})
    with dog.run("stop_when_idle") as run, run.paused():
        dog.advance(600, tick=10)
    assert not dog.opened


def test_a_model_around_a_model_makes_one_call(simulate):
    dog = simulate(caps={"model_calls": 1, "tokens": 100})
    with dog.run("r") as run, run.step("router", kind="model") as router:
        with run.step("gpt", kind="model") as inner:
            inner.count_tokens(100)
        router.count_tokens(100)
    assert not dog.opened


def test_a_runaway_does_not_hide_a_hang(simulate):
    dog = simulate(caps={"model_calls": 1}, stall_after=30)
    with dog.run("r") as run:
        crawl(dog, run, 3)
        with run.step("hangs"):
            dog.advance(31)
    assert [incident.kind for incident in dog.opened] == ["runaway", "stall"]


def test_caps_are_taken_as_people_type_them(monkeypatch):
    monkeypatch.setenv("STALLWATCH_CAPS", ' {"Time": "30m", "model-calls": "200", "tokens": 2e6} ')
    monkeypatch.setenv("STALLWATCH_MAY_REPEAT", "job_status, wait")
    settings = Watchdog().settings
    assert settings.caps == Caps(time=1800, model_calls=200, tokens=2_000_000)
    assert settings.may_repeat == ("job_status", "wait")
    assert Watchdog(caps={"tokens": "2,000,000", "time": None}).settings.caps == Caps(tokens=2e6)
    assert Watchdog(caps={}).settings.caps is None


@pytest.mark.parametrize(
    ("caps", "words"),
    [
        ({"calls": 5}, "'calls' is no cap; there are time, model_calls"),
        ({"tokens": 0}, "tokens: expected a whole number"),
        ({"tokens": "lots"}, "tokens: expected a whole number"),
        ({"tokens": float("nan")}, "tokens: expected a whole number"),
        ({"tool_calls": 1.5}, "tool_calls: expected a whole number"),
        ({"tool_calls": True}, "tool_calls: expected a whole number"),
        ({"time": "soon"}, "time: "),
        (200, "expected a table"),
    ],
)
def test_a_bad_cap_is_refused_by_name(caps, words):
    with pytest.raises(SettingError, match=f"caps: {words}"):
        Watchdog(caps=caps)
