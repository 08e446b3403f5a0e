"""Which step a policy or a budget means, and what is done with it."""

import threading
from contextlib import suppress

import pytest

from stallwatch import Recover, SettingError, StallError, Watchdog, watched
from stallwatch.adapter import Call, keep_results
from stallwatch.tracking.finding import Finding

LIMIT = 0.3


def hang(*_):
    threading.Event().wait()


def as_tool_call(step):
    step.origin = Call()
    step.origin.answers_model = True
    return step


@pytest.mark.parametrize(
    ("kind", "incident", "expected"),
    [("tool", "stall", 1), ("model", "stall", 2), ("node", "deadlock", 3), ("node", "stall", 4)],
)
def test_a_name_wins_over_a_kind_of_step_and_that_over_a_kind_of_incident(kind, incident, expected):
    keys = ["search", " Kind: MODEL", "incident:deadlock", "*"]
    dog = Watchdog(on_stall={key: Recover(retries=n) for n, key in enumerate(keys, 1)})
    outer = dog.run("r").step("search" if kind == "tool" else "other", kind=kind)
    step = outer.step("inner", kind="model" if kind == "tool" else "step")
    assert dog.settings.on_stall.of(step, incident).retries == expected


@pytest.mark.parametrize(
    "options",
    [
        {"on_stall": {"incident:hang": "abort"}},
        {"on_stall": {1: "abort"}},
        {"budgets": {"incident:stall": 5}},
    ],
)
def test_a_key_that_can_mean_nothing_is_refused(options):
    with pytest.raises(SettingError, match=f"{next(iter(options))}.*expected"):
        Watchdog(**options)


def test_a_budget_can_go_by_kind_of_step(simulate):
    dog = simulate(stall_after=100, budgets={"kind:tool": 10, "slow": 50})
    with dog.run("r") as run:
        for name in ("quick", "slow"):
            run.step(name, kind="tool").open()
        dog.advance(11)
        assert [each.path[-1] for each in dog.opened[0].culprits] == ["quick"]


def test_a_name_that_matched_no_step_gets_one_warning(simulate, caplog):
    dog = simulate(
        budgets={"serach": 5, "writer": 5}, on_stall={"search": "abort", "gone": "abort"}
    )
    for _ in range(2):
        with dog.run("r") as run, run.step("search", agent="writer"):
            pass
        dog.close()
    assert sorted(caplog.messages) == [
        'stallwatch: budgets: no step, tool or agent so far is named "serach"; did you mean "search"?',  # noqa: E501
        'stallwatch: on_stall: no step, tool or agent so far is named "gone"',
    ]


@pytest.mark.parametrize("ending", ["returns", "raises", "is kept", "is kept further in"])
def test_a_step_is_not_retried_once_a_tool_inside_it_has_finished(watch, ending):
    dog, tries = watch(stall_after=LIMIT, on_stall="retry"), []

    def work(run):
        tries.append(1)
        with run.step("part") as part:
            tool = run.step("mail", kind="tool").open()
            tool.close(ValueError() if ending == "raises" else None)
            if ending == "is kept further in":
                keep_results(part)
        if ending == "is kept":
            keep_results(part.parent)
        hang()

    with pytest.raises(StallError), dog.run("r") as run:
        run.step("work").call(work, run)
    assert len(tries) == (2 if ending == "is kept" else 1)


def test_recover_makes_a_model_call_again_and_then_gives_its_caller_a_timeout(watch):
    dog, calls = watch(stall_after=LIMIT, on_stall="recover"), []
    with dog.run("r") as run, pytest.raises(TimeoutError):
        run.step("gpt", kind="model").call(lambda: calls.append(1) or hang())
    resolved = dog.wait_for("resolved")
    assert (calls, resolved.all_clear) == ([1, 1], True)
    assert resolved.actions[-1] == "raised a timeout from gpt"


def test_a_model_call_in_a_with_block_ends_in_a_timeout_even_if_it_swallows_ours(watch):
    with watch(stall_after=LIMIT, on_stall="recover").run("r") as run:  # noqa: SIM117
        with pytest.raises(TimeoutError), run.step("gpt", kind="model"), suppress(Exception):
            hang()


def test_recover_answers_the_innermost_call_that_a_model_has_made(watch):
    with watch(stall_after=LIMIT, on_stall="recover").run("r") as run:
        note = as_tool_call(run.step("search", kind="tool")).call(watched(hang))
    assert note.startswith("[stallwatch] ")
    assert "may or may not have taken effect" in note


def test_a_run_gets_notes_for_five_incidents_and_the_sixth_aborts_it(watch):
    dog, notes = watch(stall_after=LIMIT, on_stall="recover"), []
    with pytest.raises(StallError), dog.run("r") as run:  # noqa: PT012
        for name in "abcdefg":
            notes.append(as_tool_call(run.step(name, kind="tool", input=name)).call(hang))
            with run.paused():
                dog.wait_for("resolved", len(notes))
    assert len(notes) == 5
    assert "has had 5 notes" in dog.wait_for("escalated").outcome


def test_recover_never_runs_other_work_again(watch):
    dog, calls = watch(stall_after=LIMIT, on_stall="recover"), []
    with pytest.raises(StallError):
        watched(lambda: calls.append(1) or hang(), watchdog=dog)()
    assert (calls, dog.wait_for("resolved").stopped) == ([1], True)


def test_a_named_fallback_replaces_that_step_or_nothing(watch):
    spare = Recover(fallback=lambda _, given: f"no {given}")
    dog = watch(stall_after=LIMIT, on_stall={"outer": spare})
    inner = watched(hang)
    assert watched(lambda _: inner("b"), name="outer", watchdog=dog)("a") == "no a"
    with pytest.raises(StallError), dog.run("r") as run, run.step("outer"):
        inner("b")


@pytest.mark.parametrize(("kind", "tries"), [("model", 2), ("tool", 1)])
def test_an_early_finding_only_makes_a_model_call_again(watch, kind, tries):
    dog, calls = watch(on_stall="retry"), []

    def work():
        calls.append(1)
        if len(calls) == 1:
            finding = Finding(kind="stall", run=run, summary="", steps=[step], remedy="again")
            finding.over = lambda: step.closed
            with dog.engine.isolation.alone():
                dog.engine.cases.take(finding, scene := dog.engine.scene())
                dog.engine.cases.plan(scene)
            if kind == "model":
                hang()
            dog.look()
        return step.stopping

    with dog.run("r") as run:
        step = run.step("call", kind=kind)
        assert step.call(work) is False
    assert (len(calls), dog.having("escalated")) == (tries, [])
