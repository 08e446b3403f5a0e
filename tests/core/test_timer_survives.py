"""Whatever fails or blocks on the way, a hang is still reported."""

import gc
import importlib
import inspect
import pkgutil
import sys
import threading
import time

import pytest

import stallwatch
from stallwatch import hookimpl
from stallwatch.cpython.collector import ROOM_FOR_A_LOOK
from stallwatch.detectors import stall
from stallwatch.engine import workers
from stallwatch.engine.workers import supervisor
from support import PATIENCE, run_program, until

# The backstop is the timer of last resort, and a scene only carries what detectors are given.
ESSENTIAL = ("detectors.backstop", "detectors.scene", "stacks.look", "incidents.undiagnosed")


def functions():
    """Every function and method that reads a stack, detects or diagnoses."""
    for layer in ("stacks", "detectors", "diagnosis"):
        package = importlib.import_module(f"stallwatch.{layer}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            module = importlib.import_module(found.name)
            owners = [module, *(each for each in vars(module).values() if inspect.isclass(each))]
            for value in (value for owner in owners for value in vars(owner).values()):
                if inspect.isfunction(value) and value.__code__.co_filename == module.__file__:
                    name = f"{found.name}.{value.__qualname__}"
                    if not any(part in name for part in ESSENTIAL) and "__init__" not in name:
                        yield value.__code__


@pytest.fixture
def quick_supervisor(monkeypatch):
    monkeypatch.setattr(workers, "CHECK_EVERY", 0.05)


def hang_once(dog):
    """Let a step hang on a thread until its time is up, and return the incidents."""
    waiting, release = threading.Event(), threading.Event()

    def work():
        with dog.run("job") as run, run.step("fetch"):
            waiting.set()
            release.wait()

    thread = threading.Thread(target=work)
    thread.start()
    waiting.wait()
    try:
        dog.advance(12, tick=1)
        return dog.opened
    finally:
        release.set()
        thread.join()


@pytest.mark.faults
def test_with_each_reader_and_detector_failing_in_turn_the_hang_is_reported(simulate):
    codes, used, look = set(functions()), {}, stallwatch.Watchdog.look

    def with_tracer(tracer):
        """A tracer that raises is switched off, so a profiler switches it on again."""

        def traced_look():
            before = sys.gettrace(), sys.getprofile()
            sys.settrace(tracer)
            sys.setprofile(lambda *_: sys.settrace(tracer))
            try:
                look(dog)
            finally:
                sys.setprofile(before[1])
                sys.settrace(before[0])

        with simulate(stall_after=10) as dog:
            dog.look = traced_look
            return hang_once(dog)

    with_tracer(lambda frame, *_: used.setdefault(frame.f_code) if frame.f_code in codes else None)
    assert {stall.detect.__code__} < used.keys()
    for code in used:

        def break_it(frame, *_, code=code):
            if frame.f_code is code:
                raise ZeroDivisionError

        seen = [(each.kind, each.culprits[0].path) for each in with_tracer(break_it)]
        assert seen == [("stall", ["job", "fetch"])], code


@pytest.mark.faults
def test_a_fault_in_one_run_hides_no_other(simulate):
    class Picky:
        @hookimpl
        def stallwatch_detect(self, scene):
            for run in scene.runs:
                if run.name == "poison":
                    raise ZeroDivisionError
                seen.add(run.name)

    dog, seen = simulate(stall_after=10, plugins=[Picky()]), set()
    with dog.run("poison"):
        other = dog.run("other").open()
        dog.advance(1)
        other.close()
    assert seen == {"other"}


@pytest.mark.faults
@pytest.mark.parametrize("error", [SystemExit, GeneratorExit, BaseException])
@pytest.mark.parametrize("hook", ["detect", "opened", "incident"])
def test_no_kind_of_exception_from_a_hook_hides_a_hang(simulate, hook, error):
    def broken(self):
        raise error

    plugin = type("Broken", (), {f"stallwatch_{hook}": hookimpl(broken)})()
    assert [each.kind for each in hang_once(simulate(stall_after=10, plugins=[plugin]))] == [
        "stall"
    ]


@pytest.mark.usefixtures("quick_supervisor")
@pytest.mark.parametrize("hook", ["detect", "opened"])
def test_a_hook_that_never_returns_hides_no_hang_and_takes_two_threads(watch, hook, caplog):
    release, entered = threading.Event(), []
    assert until(lambda: gc.get_threshold()[0] != ROOM_FOR_A_LOOK)
    thresholds = gc.get_threshold()

    def blocked(self):
        entered.append(threading.get_ident())
        release.wait()

    plugin = type("Blocked", (), {f"stallwatch_{hook}": hookimpl(blocked)})()
    dog = watch(stall_after=0.2, plugins=[plugin])
    try:
        for number in (1, 2, 3):
            with dog.run(f"job {number}"):
                assert dog.wait_for(count=number).run == f"job {number}"
        assert until(lambda: "the plugin Blocked has not returned" in caplog.text)
        assert len(entered) == 2
        assert until(lambda: gc.get_threshold() == thresholds)
    finally:
        release.set()
    assert len(dog.opened) == 3


@pytest.mark.parametrize("thread", ["watchdog", "supervisor", "on_incident"])
def test_a_finaliser_that_blocks_one_of_our_threads_hides_no_hang(tmp_path, thread):
    source = f"""
        import gc, logging, os, stallwatch, threading
        from stallwatch.engine import workers
        workers.CHECK_EVERY = 0.1
        told, caught, replaced = threading.Event(), threading.Event(), threading.Event()
        logging.getLogger("stallwatch").addFilter(
            lambda record: "its {thread} thread is stuck" in record.getMessage() and replaced.set()
        )
        class Stream:
            def __del__(self):
                caught.set()
                threading.Event().wait()
        def collect_there(*_):
            stream = Stream()
            stream.cycle = stream
            del stream
            worker._work = work
            gc.collect()
        dog = stallwatch.Watchdog(stall_after=1, on_incident=lambda _: told.set())
        with dog.run("job"):
            found = [*workers.supervisor.workers, workers.supervisor._own]
            [worker] = [each for each in found if each.name == "{thread}"]
            work, worker._work = worker._work, collect_there
            worker.wake()
            caught.wait()
            print(told.wait({PATIENCE}), replaced.wait({PATIENCE}), flush=True)
        os._exit(0)
    """
    assert run_program(tmp_path, source).stdout == "True True\n"


@pytest.mark.usefixtures("quick_supervisor")
def test_a_channel_that_is_only_slow_keeps_its_thread_and_its_order(watch):
    release, heard = threading.Event(), []
    dog = watch(on_incident=lambda incident: (heard.append(incident.run), release.wait()))
    for name in "ab":
        dog.engine.publish(stallwatch.Incident(kind="stall", run=name, summary=""))
    until(lambda: heard)
    worker = [each for each in supervisor.workers if each.name == "on_incident"][-1]
    until(lambda: worker._thread.checks > 2 * workers.PATIENCE)
    release.set()
    assert dog.flush()
    assert heard == ["a", "b"]
    assert gc.isenabled()


def test_nothing_is_imported_on_our_threads(tmp_path):
    """A child that is forked during an import inherits its lock, and can never import that."""
    source = """
        import asyncio, stallwatch, subprocess, sys, threading
        main, late = threading.get_ident(), []
        sys.addaudithook(
            lambda event, about: event == "import" and threading.get_ident() != main
            and late.append(about[0])
        )
        async def sleeps():
            await asyncio.Event().wait()
        lock = threading.Lock()
        def locks():
            with lock, lock:
                pass
        dog = stallwatch.Watchdog(stall_after=0.7, on_stall="abort", store="local")
        for hang in (lambda: asyncio.run(sleeps()), lambda: subprocess.run(["sleep", "60"]), locks):
            try:
                stallwatch.watched(hang, watchdog=dog)()
            except stallwatch.StallError:
                pass
        dog.close()
        print(late)
    """
    done = run_program(tmp_path, source)
    assert done.stdout == "[]\n"
    assert sum(each["status"] == "open" for each in done.incidents) == 3


@pytest.mark.parametrize(
    "order", ["patch, load, start", "load, patch, start", "load, start, patch"]
)
def test_a_gevent_program_runs_unharmed_and_a_blocked_hub_is_reported(tmp_path, order):
    source = f"""
        import _thread, os
        blocked = _thread.allocate_lock()  # a real lock, so no greenlet runs while it is waited on
        blocked.acquire()
        def patch():
            from gevent import monkey
            monkey.patch_all()
        def load():
            from stallwatch import Watchdog
        def start():
            global dog
            import stallwatch
            told = lambda incident: incident.status == "open" and blocked.release()
            dog = stallwatch.Watchdog(budgets={{"stuck": 0.3}}, on_incident=told)
            with dog.run("first"):
                pass
        for stage in ({order}):
            stage()
        import time
        from concurrent.futures import ThreadPoolExecutor
        def job(number):
            with dog.run("job") as run:
                return run.step("nap").call(time.sleep, 0.05) or number
        with ThreadPoolExecutor(4) as pool:
            print(sum(pool.map(job, range(10))))
        with dog.run("stuck"):
            blocked.acquire()
    """
    done = run_program(tmp_path, source, timeout=60)
    assert (done.returncode, done.stdout) == (0, "45\n")
    assert [(each["run"], each["status"]) for each in done.incidents] == [
        ("stuck", "open"),
        ("stuck", "resolved"),
    ]
    assert "Traceback" not in done.stderr
    assert "not affected" not in done.stderr


def test_a_slow_look_is_not_taken_for_a_suspension(watch):
    class Slow:
        @hookimpl
        def stallwatch_detect(self):
            time.sleep(0.6)

    dog = watch(stall_after=3, plugins=[Slow()])
    with dog.run("job"):
        assert dog.wait_for().kind == "stall"


def test_a_slow_start_of_the_watchdog_is_not_held_against_its_first_run(simulate):
    class Slow:
        @hookimpl
        def stallwatch_start(self):
            dog.advance(60, tick=1)

    dog = simulate(stall_after=10, plugins=[Slow()])
    with dog.run("first"):
        dog.advance(9)
        assert dog.opened == []
        dog.advance(2)
        assert len(dog.opened) == 1


def test_a_flush_with_nothing_to_report_asks_no_detector(simulate):
    asked = []
    plugin = type("Asked", (), {"stallwatch_detect": hookimpl(lambda self: asked.append(1))})
    with (dog := simulate(plugins=[plugin()])).run("job"):
        assert (dog.flush(), asked) == (True, [])


def test_a_run_that_opens_during_close_is_reported(simulate):
    class Stopping:
        @hookimpl
        def stallwatch_stop(self):
            if not runs:
                runs.append(dog.run("late").open())

    dog, runs = simulate(stall_after=10, plugins=[Stopping()]), []
    with dog.run("first"):
        pass
    dog.close()
    dog.advance(12, tick=1)
    runs[0].close()
    assert [each.run for each in dog.opened] == ["late"]
