"""Loops of plain steps, and the steps in which a loop is answered."""

import dataclasses
import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stallwatch
from stallwatch import StallError
from stallwatch.tracking.repeats.fingerprints import State, fingerprint
from support import line_with


def play(dog, steps, pause=0.0, **options):
    with dog.run("r") as run:
        for name, given_, result in steps:
            with run.step(name, input=given_, **options) as step:
                dog.advance(pause)
                step.output = result
    return dog.opened


def pages(incidents):
    return [incident for incident in incidents if incident.priority >= 8]


def ring(size, laps):
    return [(f"agent{n}", "task", "over to you") for n in range(size)] * laps


@pytest.mark.parametrize(("size", "laps"), [(1, 7), (2, 4), (5, 3), (20, 3)])
def test_a_ring_pages_after_six_repeats_and_three_laps_and_only_once(simulate, size, laps):
    assert not pages(play(simulate(), ring(size, laps)[:-1]))
    assert pages(play(simulate(), ring(size, laps)))
    [incident] = play(simulate(), ring(size, 30))
    assert incident.kind == "livelock"
    assert incident.cycle == [f"agent{n}" for n in range(size)]


@pytest.mark.parametrize("size", [1, 3, 8, 30])
def test_a_ring_is_found_after_any_amount_of_fast_new_work(simulate, size):
    work = [("fetch", n, "ok") for n in range(1000)]
    assert len(pages(play(simulate(), work + ring(size, 30)))) == 1


def test_a_history_that_grows_by_the_same_messages_is_no_change(simulate):
    lap = [{"role": "assistant", "content": "Which?"}, {"role": "user", "content": "That one"}]
    steps = [
        ("reply", [{"role": "system", "content": "Hi"}] + lap * n, "Which?") for n in range(40)
    ]
    assert len(play(simulate(), steps)) == 1


def staff(done):
    return State({"users": [{"role": "editor", "done": n < done} for n in range(20)]})


HEALTHY = {
    "a batch": [("fetch", {"id": n}, "ok") for n in range(50)],
    "a batch that all fails": [("fetch", {"id": n}, "Error 404") for n in range(50)],
    "a counter": [("tick", None, n) for n in range(50)],
    "a counter in a text": [("read", "job", f"{n} of 50 done") for n in range(50)],
    "a second pass": [*[("check", n, "ok") for n in range(20)] * 2, ("report", 1, "ok")],
    "a short repeat that ends": [*[("search", "q", "none")] * 6, ("answer", "q", "sorry")],
    "a constant step between real ones": [
        s for n in range(20) for s in [("read", n, n), ("commit", "db", "ok")]
    ],
    "steps that say nothing of their data": [("work", None, None)] * 50,
    "steps that give only a result": [("save", None, "ok")] * 50,
    "a constant step between silent ones": [("work", None, None), ("commit", "db", "ok")] * 20,
    "a long prompt that differs near its end": [
        ("label", [{"role": "user", "content": str(t)} for t in (*range(20), -n, "go")], "yes")
        for n in range(2, 12)
    ],
    "a few-shot prompt that differs in the middle": [
        ("label", [{"role": "user", "content": str(t)} for t in (*"abcdefg", n, *"hijkl")], "yes")
        for n in range(10)
    ],
    "records that have a role": [("onboard", staff(n), None) for n in range(20)],
    "inputs too large to compare": [("edit", "x" * 1_000_000, "ok")] * 10,
    "objects that can't be seen into": [("next", threading.Event(), "ok")] * 10,
}


@pytest.mark.parametrize("steps", HEALTHY.values(), ids=HEALTHY)
def test_healthy_repetition_is_left_alone(simulate, steps):
    assert not play(simulate(), steps)


@pytest.mark.parametrize("kind", ["step", "tool", "model"])
def test_parallel_siblings_are_no_laps(simulate, kind):
    dog = simulate()
    with dog.run("r") as run:
        steps = [run.step("vote", input="q", kind=kind).open() for _ in range(50)]
        for step in steps:
            dog.advance(0.01)
            step.output = "yes"
            step.close()
    assert not dog.opened


def test_marked_progress_makes_a_lap_new(simulate):
    dog = simulate()
    with dog.run("r") as run:
        for _ in range(10):
            run.step("drain", input="inbox").call(stallwatch.mark_progress)
    assert not dog.opened


def test_a_person_who_repeats_an_answer_is_no_loop(simulate):
    dog = simulate()
    with dog.run("r") as run:
        for _ in range(20):
            with run.step("ask", input="More?") as step, stallwatch.waiting_for_human():
                step.output = "yes"
    assert not dog.opened


@pytest.mark.parametrize("result", ["pending", "42"])
def test_polling_gets_until_stall_after_and_is_then_a_stall(simulate, result):
    assert not pages(play(simulate(stall_after=30), [("check", "job", result)] * 25, pause=1))
    [incident] = play(simulate(stall_after=30), [("check", "job", result)] * 90, pause=1)
    assert (incident.kind, incident.culprits[0].path) == ("stall", ["r", "check"])
    assert 30 <= incident.quiet_for <= 31


def test_a_loop_of_any_slowness_reaches_stall_after(simulate):
    incident = play(simulate(stall_after=30), [("check", "job", "42")] * 5, pause=20)[0]
    assert (incident.kind, incident.culprits[0].path) == ("stall", ["r", "check"])


def test_polling_beside_a_branch_that_works_is_no_stall(simulate):
    dog = simulate(stall_after=30)
    with dog.run("r") as run, run.step("poller") as poller:
        worker = stallwatch.Step("worker", run).open()
        for number in range(90):
            poller.step("check", input="job").call(lambda: dog.advance(1) or "pending")
            worker.step("page", input=number).call(lambda: "ok")
        worker.close()
    assert not dog.opened


def test_slow_laps_that_fail_or_wait_only_on_a_model_are_not_polling(simulate):
    assert play(simulate(), [("check", "job", "Error 500")] * 16, pause=1)[0].kind == "livelock"
    assert pages(play(simulate(), [("gpt", "q", "a")] * 8, pause=5, kind="model"))


def test_a_step_that_may_repeat_makes_no_livelock_but_no_progress_either(simulate):
    steps = [("check", "job", "42"), ("log", "job", "ok")] * 200
    assert not play(simulate(may_repeat=["check"]), steps)
    [incident] = play(simulate(may_repeat="check", stall_after=30), steps, pause=0.1)
    assert incident.kind == "stall"


def test_a_loop_is_stopped_only_once_it_has_gone_on_after_its_page_and_never_retried(simulate):
    dog, laps = simulate(on_stall="retry"), []

    @stallwatch.watched  # the tool
    def search(query):
        laps.append(query)
        return "nothing"

    def go_round(times):
        for _ in range(times):
            search("q")
            dog.look()

    with dog.run("short"):
        go_round(9)
    assert len(pages(dog.opened)) == 1
    laps.clear()
    with pytest.raises(StallError, match="Livelock") as stopped, dog.run("endless"):
        go_round(1000)
    assert len(laps) == 10
    assert stopped.value.incident.culprits[0].where.endswith(line_with("the tool", __file__))


def test_a_fast_loop_is_stopped_from_the_watchdogs_own_thread(watch):
    search = stallwatch.watched(lambda query: "nothing", name="search")
    with pytest.raises(StallError, match="Livelock"), watch(on_stall="abort").run("endless"):
        all(map(search, itertools.repeat("q")))


def test_a_second_loop_is_not_lost_behind_the_first(simulate):
    dog = simulate()

    def go_round(parent, name):
        for _ in range(10):
            parent.step(name, input="q", kind="tool").call(lambda: "same")
            dog.look()

    with dog.run("r") as run:
        first, second, like_the_first = (run.step(name).open() for name in "abc")
        go_round(first, "search")
        go_round(like_the_first, "search")
        go_round(second, "fetch")
        assert [incident.cycle for incident in dog.opened] == [["search"], ["fetch"]]
        first.close()
        like_the_first.close()
        dog.look()
        go_round(run.step("d").open(), "search")
    assert [incident.cycle for incident in dog.opened] == [["search"], ["fetch"], ["search"]]


@pytest.mark.parametrize(
    ("step", "deepest", "kinds"), [(0, 30, ["livelock"]), (1, 30, []), (0, 10, [])]
)
def test_laps_can_nest(simulate, step, deepest, kinds):
    dog = simulate()

    def send(run, depth):
        with run.step("handle", agent="ab"[depth % 2], input=depth * step):
            if depth < deepest:
                send(run, depth + 1)

    with dog.run("r") as run:
        send(run, 0)
    assert [incident.kind for incident in dog.opened] == kinds


def stream(dog, text, piece=5, gap=0.0):
    with dog.run("r") as run, run.step("gpt", kind="model") as step:
        for start in range(0, len(text), piece):
            step.streamed(text[start : start + piece])
            dog.advance(gap)
    return [incident.kind for incident in dog.opened]


@pytest.mark.parametrize("piece", [1, 5, 80])
@pytest.mark.parametrize(
    "text",
    [
        "Well. " + "I apologise for the confusion, let me try that once again. " * 6,
        "again and " * 40,
        "この問題についてもう一度考えてみます。" * 20,
    ],
)
def test_a_stream_that_repeats_a_passage_is_a_livelock(simulate, text, piece):
    assert stream(simulate(), text, piece) == ["livelock"]


@pytest.mark.parametrize(
    "text",
    [
        "| yes | yes | no |\n" * 100,
        "```\n" + "print hello world and all of the people in it\n" * 100,
        "    total += step(total)\n" * 100,
        "0, " * 500,
        "-" * 2000,
        "none,none,none\n" * 100,
        "[" + '"positive", ' * 100,
        "- status: ok\n" * 100,
        "- summary: nothing of note was found in this part of the file\n" * 100,
        "yes\n" * 200,
        "".join(f"Item {n} is in stock and ships today. " for n in range(100)),
    ],
)
def test_tables_code_and_lists_in_a_stream_are_left_alone(simulate, text):
    assert not stream(simulate(), text)


@pytest.mark.parametrize("text", ["{" + " \n\t" * 1000, "[" + '"a", ' * 600])
def test_blanks_and_a_list_of_one_item_without_end_are_no_progress(simulate, text):
    assert stream(simulate(stall_after=30), text, gap=0.1) == ["stall"]


values = st.recursive(
    st.none() | st.integers(2, 10**6) | st.text(min_size=1, max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=10,
)


@given(values, values)
def test_fingerprints_differ_where_values_do(first, second):
    assert fingerprint(first) == fingerprint(first) is not None
    assert first == second or fingerprint(first) != fingerprint(second)


def test_a_fingerprint_survives_cycles_and_sees_into_records():
    endless = []
    endless.append(endless)
    record = dataclasses.make_dataclass("Record", ["count"], slots=True)
    assert fingerprint(endless) is None
    first = fingerprint(State(record(1)))
    assert first == fingerprint(State(record(1))) != fingerprint(State(record(2)))


def test_polling_is_forgotten_once_real_progress_is_marked(simulate):
    dog = simulate(stall_after=30)
    with dog.run("r") as run:
        for number in range(100):
            with run.step("check", input=number if number > 5 else 0) as step:
                step.output = "pending"
                dog.advance(1)
            if number == 5:
                run.progress()
    assert not dog.opened


def test_a_step_that_uses_up_its_input_is_compared_by_what_it_got(simulate):
    dog, drain = simulate(), stallwatch.watched(list.clear)
    with dog.run("r"):
        for number in range(10):
            drain([number])
    assert not dog.opened


def test_an_empty_error_field_is_no_error(simulate):
    steps = [("check", "job", '{"state": "running", "error": ""}')] * 20
    assert not play(simulate(), steps, pause=1)
