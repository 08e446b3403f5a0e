"""The adapter kit, on a small framework that each test gets a fresh copy of."""

import asyncio
import importlib
import inspect
import itertools
import pickle
import sys
import threading

import pytest

from stallwatch import Recover, StallError, default_watchdog, watched
from stallwatch.adapter import (
    Adapter,
    AllOrNone,
    Entry,
    Internal,
    Mark,
    Model,
    Pause,
    Seams,
    Tokens,
    Tool,
    as_scope,
    as_step,
    as_stream,
    current,
    iterate,
    next_try,
    scope,
    with_note,
)
from support import line_with

SOURCE = """
class Handoff(Exception):
    pass

class Team:
    def __init__(self):
        self._queue = []
    def run(self, work):
        return work()
    async def arun(self, work):
        return await work()
    def stream(self, items):
        return (yield from items)
    async def astream(self, first):
        try:
            yield (yield first)
        except ValueError:
            yield "handled"

class Tool:
    def call(self, work):
        return work()
    async def acall(self, work):
        return await work()

def wait(work):
    return work()

def token(text):
    return text
"""
serial = itertools.count()


class Run(Entry):
    def begin(self, team, given):
        return self.new_step("team", given)


class Call(Tool):
    def begin(self, tool, work):
        return self.new_step(type(tool).__name__)

    def from_fallback(self, value):
        return {"result": value}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a package that nothing has imported yet."""
    name = f"toy{next(serial)}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("")
    (tmp_path / name / "core.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return name


@pytest.fixture
def adapt(package):
    def make(rows=None, **options):
        adapter = Adapter("toy", **options)
        rows = {"Team.run,arun,stream,astream": Run, "Tool*.call,acall": Call, **(rows or {})}
        adapter.add({"a feature": {f"{package}.core:{key}": row for key, row in rows.items()}})
        adapter.attach()
        return adapter, importlib.import_module(f"{package}.core")

    return make


def path():
    return [step.name for step in current().lineage()][::-1] if current() else None


def hang():
    threading.Event().wait()


def test_only_a_marked_object_starts_a_run_until_everything_is_watched(adapt, watch):
    adapter, toy = adapt()
    dog = watch()
    marked = adapter.watch(toy.Team(), dog, run_id="order-17")
    assert marked.run(lambda: toy.Tool().call(path)) == ["team", "Tool"]
    assert marked.run(lambda: current().run.id) == "order-17"
    assert toy.Team().run(path) is toy.Tool().call(path) is None
    adapter.install()
    assert toy.Team().run(lambda: current().run.host) is default_watchdog().engine
    assert marked.run(lambda: toy.Team().run(path)) == ["team", "team"]
    assert not dog.engine.runs


def test_attaching_imports_nothing_and_wraps_a_module_when_it_comes(package):
    adapter = Adapter("toy")
    adapter.add({"teams": {f"{package}.core:Team.run": Run, "no_such_package:Team.run": Run}})
    adapter.install()
    assert package not in sys.modules
    assert importlib.import_module(f"{package}.core").Team().run(path) == ["team"]
    assert adapter.found == {f"{package}.core:Team.run": True}


def test_a_module_that_is_half_loaded_is_wrapped_once_it_is_whole(package, tmp_path):
    (tmp_path / package / "core.py").write_text(f"import {package}\n{package}.hook()\n{SOURCE}")
    adapter = Adapter("toy")
    adapter.add({"teams": {f"{package}.core:Team.run": Run}})
    importlib.import_module(package).hook = adapter.install
    toy = importlib.import_module(f"{package}.core")
    assert toy.Team().run(path) == ["team"]
    assert type(toy.__spec__) is importlib.machinery.ModuleSpec


def test_a_wrapped_function_keeps_its_kind_and_can_be_pickled(adapt):
    _, toy = adapt()
    assert inspect.iscoroutinefunction(toy.Team.arun)
    assert inspect.isgeneratorfunction(toy.Team.stream)
    assert inspect.isasyncgenfunction(toy.Team.astream)
    assert list(inspect.signature(toy.Team.run).parameters) == ["self", "work"]
    assert pickle.loads(pickle.dumps(toy.Team().run))(lambda: 1) == 1


async def test_a_later_subclass_that_calls_its_base_is_one_step(adapt, watch):
    _, toy = adapt()

    class Mine(toy.Tool):
        def call(self, work):
            return super().call(work)

        def acall(self, work):  # plain, but awaited like its base's
            return super().acall(work)

    async def apath():
        return path()

    with watch().run("outer"):
        assert Mine().call(path) == await Mine().acall(apath) == ["outer", "Mine"]
        assert Mine().call(lambda: Mine().call(path)) == ["outer", "Mine", "Mine"]


def test_a_method_that_only_subclasses_define_is_wrapped(adapt, watch):
    adapter, toy = adapt()
    adapter.add({"tools": {f"?{toy.__name__}:Tool*.fetch": Call}})
    adapter.attach()

    class Mine(toy.Tool):
        def fetch(self, work):
            return work()

    with watch().run("outer"):
        assert Mine().fetch(path) == ["outer", "Mine"]


def test_a_fallback_and_a_note_become_the_frameworks_result(adapt, watch):
    adapter, toy = adapt()
    dog = watch(stall_after=60, budgets={"Tool": 0.2}, on_stall=Recover(fallback=lambda *_: "late"))
    team = adapter.watch(toy.Team(), dog)
    assert team.run(lambda: toy.Tool().call(hang)) == {"result": "late"}
    call = team.run(lambda: toy.Tool().call(lambda: current().origin))
    assert call.from_note("[stallwatch] stop") == {"result": "[stallwatch] stop"}
    assert with_note("rows", "[stallwatch] stop") == "rows\n\n[stallwatch] stop"


def test_an_abort_raises_the_adapters_error_once_the_branches_have_stopped(adapt, watch):
    class Aborted(StallError):
        pass

    open_then = []

    class Crew(Run):
        def after_abort(self, step):
            open_then.extend(step.run.steps)

    async def slow_to_stop():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.3)

    async def work():
        await asyncio.gather(toy.Tool().acall(asyncio.Event().wait), toy.Tool().acall(slow_to_stop))

    adapter, toy = adapt({"Team.run,arun,stream,astream": Crew}, error_type=Aborted)
    team = adapter.watch(toy.Team(), watch(stall_after=0.2, on_stall="abort"))
    with pytest.raises(Aborted):
        asyncio.run(team.arun(work))
    assert [step.name for step in open_then] == ["team"]


def test_control_flow_is_no_failure_in_that_frameworks_steps_alone(adapt, package, watch):
    handoff = importlib.import_module(f"{package}.core").Handoff
    adapter, toy = adapt(control_flow=[handoff])
    steps = []

    @watched(watchdog=(dog := watch()))
    def hand_off():
        steps.append(current())
        raise handoff

    for call in (lambda: adapter.watch(toy.Team(), dog).run(hand_off), hand_off):
        with pytest.raises(handoff):
            call()
    assert [step.failed for step in steps] == [False, True]


@pytest.mark.parametrize("marked", [True, False])
async def test_a_stream_takes_what_its_reader_sends_and_throws(adapt, watch, marked):
    def echo():
        try:
            yield (yield "ready")
        except KeyboardInterrupt:
            return "handled"

    adapter, toy = adapt()
    team = adapter.watch(toy.Team(), watch()) if marked else toy.Team()
    for stream in (team.stream(echo()), watched(echo, watchdog=watch())()):
        assert [next(stream), stream.send("hello")] == ["ready", "hello"]
        with pytest.raises(StopIteration, match="handled"):
            stream.throw(KeyboardInterrupt)
    bare = inspect.unwrap(toy.Team.astream)
    for stream in (team.astream("ready"), watched(bare, watchdog=watch())(team, "ready")):
        got = [await anext(stream), await stream.asend("hello"), await stream.athrow(ValueError())]
        assert got == ["ready", "hello", "handled"]
        await stream.aclose()
    assert current() is None


def test_a_model_reports_its_usage_whether_it_streams_or_not(adapt, watch):
    calls = []

    class Reply(Model):
        def begin(self, client, given):
            calls.append(self)
            return self.new_step("model")

        def usage(self, result):
            return result.get("tokens")

    _, toy = adapt({"Team.run,arun,stream,astream": Reply})
    with watch().run("chat"):
        toy.Team().run(lambda: {"tokens": 7})
        list(toy.Team().stream([{"tokens": 2}, {}, {"tokens": 3}]))
    assert [call.tokens for call in calls] == [7, 5]


@pytest.mark.parametrize("row", [Pause(), Pause(human=True)])
def test_a_pause_is_no_stall(adapt, simulate, row):
    _, toy = adapt({"wait": row})
    with (dog := simulate(stall_after=10)).run("job"):
        toy.wait(lambda: dog.advance(60, tick=1))
        assert dog.opened == []
        dog.advance(11, tick=1)
    assert len(dog.opened) == 1


@pytest.mark.parametrize(("text", "stalls"), [("word{}", 0), (" ", 1)])
def test_tokens_are_progress_unless_they_are_blank(adapt, simulate, text, stalls):
    _, toy = adapt({"token": Tokens(lambda text: text)})
    with (dog := simulate(stall_after=10)).run("job"):
        for number in range(4):
            toy.token(text.format(number))
            dog.advance(4, tick=1)
    assert len(dog.opened) == stalls


def test_the_frameworks_own_work_is_no_progress(adapt, simulate):
    class Save(Internal):
        def begin(self, work):
            return self.new_step("save")

    _, toy = adapt({"wait": Save})
    with (dog := simulate(stall_after=10)).run("job"):
        for _ in range(4):
            assert toy.wait(path) == ["job", "save"]
            dog.advance(4, tick=1)
    assert len(dog.opened) == 1


def test_the_frameworks_own_tries_and_its_pauses_between_them_add_up_to_no_stall(simulate):
    with (dog := simulate(stall_after=10)).run("job") as run, run.step("fetch") as step:
        for _ in range(4):
            dog.advance(8, tick=1)
            next_try(step, ConnectionError(), pause=20)
            dog.advance(20, tick=1)
        assert dog.opened == []
        dog.advance(11, tick=1)
    assert dog.opened[0].steps_completed == 4


@pytest.mark.faults
@pytest.mark.parametrize("hook", ["find_mark", "begin", "on_result", "on_item", "on_end"])
def test_a_fault_in_a_spec_changes_no_result(adapt, watch, caplog, hook):
    broken = type("Broken", (Run,), {hook: lambda *_: 1 / 0})
    adapter, toy = adapt({"Team.run,arun,stream,astream": broken})
    team = adapter.watch(toy.Team(), dog := watch())
    assert (team.run(lambda: 1), list(team.stream([1, 2])), dog.engine.runs) == (1, [1, 2], {})
    assert "the program is not affected" in caplog.text


def test_what_is_gone_is_said_once_and_only_its_feature_is_lost(package, caplog):
    adapter, core = Adapter("toy"), f"{package}.core"
    adapter.add(
        {
            "teams": {f"{core}:Team.run,gone": Run, f"?{core}:Team.newer": Run},
            "tools": AllOrNone({f"{core}:Tool.call": Call, f"{core}:Tool.gone": Call}),
            "memory": {f"{package}.moved:Memory.save": Call},
        }
    )
    adapter.install()
    adapter.install()
    toy = importlib.import_module(core)
    assert toy.Team().run(lambda: toy.Tool().call(path)) == ["team"]
    assert sorted(line.split(", so ")[1] for line in caplog.messages) == [
        f"{feature} won't work" for feature in ("memory", "teams", "tools")
    ]


def test_a_version_outside_the_range_gets_one_line_and_the_rest_goes_on(adapt, caplog):
    adapter, toy = adapt({"gone,lost": Pause()}, versions={"pytest": "<1", "absent": ">=1"})
    adapter.install()
    assert toy.Team().run(path) == ["team"]
    [line] = caplog.messages
    assert f"pytest {pytest.__version__} is outside the supported range <1" in line


def test_a_probe_covers_the_private_attributes_that_are_read(adapt, package):
    adapter, toy = adapt()
    queue, gone = (adapter.private(f"{package}.core:Team.{n}", "x") for n in ("_queue", "_gone"))
    adapter.probe()
    assert [place for place, there in adapter.found.items() if not there] == [
        f"{package}.core:Team._gone"
    ]
    assert adapter.found[f"{package}.core:Team._queue"]
    assert (queue(toy.Team()), gone(toy.Team())) == ([], None)


def test_a_pickled_mark_holds_no_settings_and_finds_its_watchdog_again(watch):
    dog = watch(run_id="a-setting")
    pickled = pickle.dumps(Mark(dog, "order-17"))
    assert b"a-setting" not in pickled
    assert vars(pickle.loads(pickled)) == {"watchdog": dog, "run_id": "order-17"}
    elsewhere = Mark.__new__(Mark)
    elsewhere.__setstate__({"watchdog": b"unknown", "run_id": None})
    assert elsewhere.watchdog is default_watchdog()


@pytest.mark.parametrize("awaited", [False, True])
def test_a_stream_that_hangs_after_its_first_item_is_stopped_at_its_own_line(watch, awaited):
    def rows():
        yield 1
        threading.Event().wait()  # sync row

    async def arows():
        yield 1
        await asyncio.Event().wait()  # async row

    async def read(stream):
        return [row async for row in stream]

    stream = watched(arows if awaited else rows, watchdog=watch(stall_after=0.3, on_stall="abort"))
    with pytest.raises(StallError) as stopped:
        asyncio.run(read(stream())) if awaited else list(stream())
    line = line_with("async row" if awaited else "sync row", __file__)
    assert stopped.value.incident.culprits[0].where.endswith(line)


def test_places_can_be_wrapped_without_a_table(package, watch):
    def begin(owner, given):
        return scope(type(owner).__name__, "step", dog)

    def read(start, *args):
        return iterate(begin(*args), start)

    seams, dog, core = Seams("toy"), watch(), f"{package}.core"
    for _ in range(2):
        assert seams.wrap(f"{core}:Team.run", "teams", as_scope(begin))
    seams.wrap(f"{core}:Team.stream", "streams", as_stream(read, awaited=False))
    seams.wrap(f"{core}:Tool.call", "tools", as_step(begin))
    toy = importlib.import_module(core)
    assert toy.Team().run(lambda: toy.Tool().call(path)) == ["Team", "Tool"]
    assert list(toy.Team().stream(path() for _ in "a")) == [["Team"]]
