import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import stallwatch
from stallwatch.detectors import stall
from support import run_program


def test_a_stall_opens_once_resolves_and_can_open_anew(simulate):
    dog = simulate(stall_after="1m")
    with dog.run("pipeline", id="order-17") as run:
        with run.step("search", agent="researcher"):
            dog.advance(1)
        with run.step("write"):
            dog.advance(59.5, tick=0.5)
            assert not dog.opened
            dog.advance(200, tick=0.5)
            [incident] = dog.opened
            assert (incident.kind, incident.run, incident.run_id) == (
                "stall",
                "pipeline",
                "order-17",
            )
            assert (incident.steps_completed, incident.last_step) == (1, "researcher:search")
            assert 60 <= incident.quiet_for <= 61
            stallwatch.mark_progress()
            dog.advance(1)
            assert len(dog.resolved) == 1
            dog.advance(61)
    dog.advance(0.1)
    assert len({each.id for each in dog.opened}) == len(dog.resolved) == 2


def test_heartbeats_alone_do_not_hold_off_the_run_timer(simulate):
    dog = simulate(stall_after=10)
    with dog.run("r") as run, run.step("poll"):
        for _ in range(40):
            stallwatch.heartbeat()
            dog.advance(1)
        assert (len(dog.opened), len(dog.resolved)) == (1, 0)


def test_one_silent_worker_is_found_among_busy_ones(simulate):
    dog = simulate(stall_after=100, silent_after=10)
    with dog.run("r") as run:
        busy, alive, _ = (run.step(name).open() for name in ("busy", "alive", "silent"))
        for _ in range(30):
            busy.progress()
            alive.heartbeat()
            dog.advance(1)
        assert [[c.path for c in each.culprits] for each in dog.opened] == [[["r", "silent"]]]


def test_a_parent_whose_children_move_is_not_silent(simulate):
    dog = simulate(stall_after=10)
    with dog.run("r") as run, run.step("manager"):
        for number in range(10):
            with run.step("work", input=number):
                dog.advance(8)
    assert not dog.opened


@pytest.mark.parametrize("name", ["train", "trainer"])
@pytest.mark.parametrize("budget", [3, 100])
def test_a_budget_replaces_both_limits(simulate, name, budget):
    dog = simulate(stall_after=10, budgets={name: budget})
    with dog.run("r") as run, run.step("train", agent="trainer"), run.step("inside"):
        dog.advance(budget - 0.5)
        assert not dog.opened
        dog.advance(1)
        assert len(dog.opened) == 1


def test_a_human_may_take_any_time_and_the_clocks_start_afresh(simulate):
    dog = simulate(stall_after=10)
    with dog.run("r") as run, run.step("ask"):
        with stallwatch.waiting_for_human():
            dog.advance(5000, tick=50)
        dog.advance(9)
        assert not dog.opened
        dog.advance(2)
        assert len(dog.opened) == 1


@pytest.mark.parametrize(("options", "limit"), [({}, 600), ({"stall_after": 300}, 300)])
def test_a_model_call_gets_ten_minutes_unless_a_limit_is_set(simulate, options, limit):
    dog = simulate(**options)
    with dog.run("r") as run, run.step("gpt", kind="model"):
        dog.advance(limit - 1, tick=1)
        assert not dog.opened
        dog.advance(2, tick=1)
        assert len(dog.opened) == 1


def test_a_run_inside_a_step_is_watched_in_its_place(simulate):
    dog = simulate(stall_after=10)
    with dog.run("outer") as outer, outer.step("delegate"), dog.run("inner"):
        dog.advance(30)
    assert [incident.run for incident in dog.opened] == ["inner"]


def test_a_slow_reader_of_a_stream_is_no_stall(simulate):
    dog = simulate(stall_after=10)
    numbers = stallwatch.watched(lambda: (yield from range(3)), watchdog=dog)
    assert [dog.advance(60, tick=1) or number for number in numbers()] == [0, 1, 2]
    assert not dog.opened


def test_like_branches_make_one_incident_however_far_apart_they_fall_silent(simulate):
    dog = simulate(stall_after=1000, silent_after=10)
    with dog.run("r") as run:
        for _ in range(3):
            run.step("review").open()
            dog.advance(4)
        dog.advance(20)
        assert len(dog.opened) == 1


def test_a_step_that_ends_before_its_stack_is_read_is_not_reported(simulate, monkeypatch):
    dog, read = simulate(stall_after=10), stall._wait_edges
    with dog.run("r") as run:
        step = run.step("slow").open()
        monkeypatch.setattr(stall, "_wait_edges", lambda *given: step.close() or read(*given))
        dog.advance(11)
        assert (step.closed, dog.opened) == (True, [])


def test_time_spent_suspended_does_not_count(tmp_path):
    source = """
        import os, signal, stallwatch, time
        with stallwatch.Watchdog(stall_after=2).run("r"):
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.7)
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(3)
        child.send_signal(signal.SIGCONT)
        assert child.communicate(timeout=30) == (b"", b"")


def test_time_spent_in_a_debugger_does_not_count(tmp_path):
    source = """
        import io, pdb, stallwatch, time
        class Thinker(io.StringIO):
            def readline(self):
                time.sleep(2.5)
                return "continue\\n"
        with stallwatch.Watchdog(stall_after=1).run("r"):
            pdb.Pdb(stdin=Thinker(), stdout=io.StringIO()).set_trace()
            time.sleep(0.1)
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.incidents) == (0, [])


@pytest.mark.parametrize(("terminal", "kinds"), [(True, []), (False, ["stdin"])])
def test_input_is_a_stall_on_a_pipe_but_not_on_a_terminal(tmp_path, terminal, kinds):
    source = f"""
        import os, stallwatch, sys, threading
        ours, theirs = os.openpty() if {terminal} else os.pipe()[::-1]
        sys.stdin = open(theirs)
        answer = lambda *_: os.write(ours, b"yes\\n")
        if {terminal}:
            threading.Timer(2.5, answer).start()
        with stallwatch.Watchdog(stall_after=1, on_incident=answer).run("r"):
            assert input() == "yes"
    """
    done = run_program(tmp_path, source)
    assert done.returncode == 0
    assert [
        i["culprits"][0]["blocked_on"] for i in done.incidents if i["status"] == "open"
    ] == kinds


def test_an_incident_holds_no_content_and_no_terminal_codes(simulate):
    dog = simulate(stall_after=1)
    with dog.run("r\x1b[2J\n") as run, run.step("s" * 5000, input="hunter2") as step:
        step.output = "hunter2"
        dog.advance(2)
    [incident] = dog.opened
    assert "hunter2" not in incident.to_json()
    assert "\x1b" not in str(incident)
    assert len(str(incident)) < 1000
    assert json.loads(incident.to_json())["version"] == 1


def test_lost_time_neither_opens_an_incident_nor_resolves_one(simulate):
    dog = simulate(stall_after=10)
    with dog.run("stuck"):
        dog.advance(11)
        with dog.run("fine") as fine:
            fine.outer.pauses -= 1
            dog.clock.now += 3600
            dog.engine.discount(3600, dog.clock.now)
            dog.advance(9)
            assert [(each.run, each.status) for each in dog.opened + dog.resolved] == [
                ("stuck", "open")
            ]


def test_threads_that_spin_on_every_core_do_not_stop_the_clock(tmp_path):
    source = """
        import os, stallwatch, threading
        go = threading.Event()
        def spin():
            go.wait()
            while True:
                pass
        with stallwatch.Watchdog(stall_after=2, on_incident=lambda _: os._exit(7)).run("r") as run:
            for _ in range(12):
                threading.Thread(target=run.step("spin").call, args=(spin,), daemon=True).start()
            go.set()
            threading.Event().wait()
    """
    assert run_program(tmp_path, source).returncode == 7
