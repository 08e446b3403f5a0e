import dataclasses
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stallwatch
from stallwatch import StallError
from stallwatch.tracking.echo import Echo
from stallwatch.tracking.fingerprint import State, fingerprint


def play(dog, steps, pause=0.0, **options):
    with dog.run("r") as run:
        for name, given_, result in steps:
            with run.step(name, input=given_, **options) as step:
                dog.advance(pause)
                step.output = result
    return dog.opened


def ring(size, laps):
    return [(f"agent{n}", "task", "over to you") for n in range(size)] * laps


@pytest.mark.parametrize("size", [1, 2, 5, 20])
def test_a_ring_is_reported_in_its_third_lap_and_only_once(simulate, size):
    assert not play(simulate(), ring(size, 3)[:-1])
    [incident] = play(simulate(), ring(size, 30))
    assert incident.kind == "livelock"
    assert incident.cycle == [f"agent{n}" for n in range(size)]


def test_a_call_that_keeps_failing_between_idle_thoughts_is_reported(simulate):
    steps = [s for n in range(3) for s in [("book", "A1", "Error: no seats"), ("think", n, "")]]
    assert [incident.cycle for incident in play(simulate(), steps)] == [["book"]]


def test_a_history_that_grows_by_the_same_messages_is_no_change(simulate):
    lap = [{"role": "assistant", "content": "Which?"}, {"role": "user", "content": "That one"}]
    steps = [
        ("reply", [{"role": "system", "content": "Hi"}] + lap * n, "Which?") for n in range(40)
    ]
    assert len(play(simulate(), steps)) == 1


HEALTHY = {
    "a batch": [("fetch", {"id": n}, "ok") for n in range(50)],
    "a counter": [("tick", None, n) for n in range(50)],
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
    "values too large to compare": [("edit", "x" * 1_000_000, "ok")] * 10,
    "objects that can't be seen into": [("next", threading.Event(), "ok")] * 10,
    "a few-shot prompt that differs in the middle": [
        (
            "label",
            [{"role": "user", "content": text} for text in ("a", "b", "c", str(n), "go")],
            "yes",
        )
        for n in range(10)
    ],
}


@pytest.mark.parametrize("steps", HEALTHY.values(), ids=HEALTHY)
def test_healthy_repetition_is_left_alone(simulate, steps):
    assert not play(simulate(), steps)


def test_parallel_siblings_are_no_laps(simulate):
    dog = simulate()
    with dog.run("r") as run:
        both = threading.Barrier(6)
        steps = [run.step("vote", input="q") for _ in range(6)]
        threads = [threading.Thread(target=s.call, args=(lambda: both.wait() * 0,)) for s in steps]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert not dog.opened


def test_marked_progress_makes_a_lap_new(simulate):
    dog = simulate()
    with dog.run("r") as run:
        for _ in range(10):
            run.step("drain", input="inbox").call(stallwatch.mark_progress)
    assert not dog.opened


def test_polling_gets_until_stall_after_and_is_then_a_stall(simulate):
    assert not play(simulate(stall_after=30), [("check", "job", "pending")] * 25, pause=1)
    [incident] = play(simulate(stall_after=30), [("check", "job", "pending")] * 90, pause=1)
    assert (incident.kind, incident.culprits[0].path) == ("stall", ["r", "check"])
    assert 30 <= incident.quiet_for <= 31


def test_slow_laps_that_fail_or_wait_only_on_a_model_are_not_polling(simulate):
    assert play(simulate(), [("check", "job", "Error 500")] * 3, pause=1)[0].kind == "livelock"
    assert play(simulate(), [("gpt", "q", "a")] * 3, pause=5, kind="model")[0].kind == "livelock"


def test_a_loop_is_stopped_only_after_as_many_laps_again_and_never_retried(watch):
    dog, laps = watch(on_stall="retry"), []
    search = stallwatch.watched(lambda query: laps.append(query) or "nothing", name="search")
    with dog.run("short"):
        [search("q") for _ in range(5)]
    laps.clear()
    with pytest.raises(StallError, match="Livelock"), dog.run("endless"):
        [search("q") for _ in range(1000)]
    assert len(laps) == 6


@pytest.mark.parametrize(("step", "kinds"), [(0, ["livelock"]), (1, [])])
def test_laps_can_nest(simulate, step, kinds):
    dog = simulate()

    def send(run, depth):
        with run.step("handle", agent="ab"[depth % 2], input=depth * step):
            if depth < 30:
                send(run, depth + 1)

    with dog.run("r") as run:
        send(run, 0)
    assert [incident.kind for incident in dog.opened] == kinds


def echoes(text, piece=5):
    echo = Echo()
    return any([echo.feed(text[n : n + piece]) for n in range(0, len(text), piece)])  # noqa: C419


@pytest.mark.parametrize("piece", [1, 5, 80])
def test_a_stream_that_repeats_a_passage_is_noticed(piece):
    assert echoes(
        "Well. " + "I apologise for the confusion, let me try that once again. " * 6, piece
    )
    assert echoes("again and " * 40, piece)
    assert echoes("この問題についてもう一度考えてみます。" * 20, piece)


@pytest.mark.parametrize(
    "text",
    [
        "| yes | yes | no |\n" * 100,
        "```\n" + "print hello world\n" * 100,
        "    total += step(total)\n" * 100,
        "0, " * 500,
        "-" * 2000,
        "none,none,none\n" * 100,
        "".join(f"Item {n} is in stock and ships today. " for n in range(100)),
    ],
)
def test_tables_code_and_lists_in_a_stream_are_left_alone(text):
    assert not echoes(text)


values = st.recursive(
    st.none() | st.integers(2, 10**6) | st.text(min_size=1, max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=10,
)


@given(values, values)
def test_fingerprints_differ_where_values_do(first, second):
    assert fingerprint([first]) == fingerprint([first]) is not None
    assert first == second or fingerprint([first]) != fingerprint([second])


def test_a_fingerprint_survives_cycles_and_sees_into_records():
    endless = []
    endless.append(endless)
    record = dataclasses.make_dataclass("Record", ["count"], slots=True)
    assert fingerprint([endless]) is None
    assert (
        fingerprint([State(record(1))])
        == fingerprint([State(record(1))])
        != fingerprint([State(record(2))])
    )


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
    assert not play(
        simulate(), [("check", "job", '{"state": "running", "error": ""}')] * 9, pause=1
    )
