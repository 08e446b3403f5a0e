"""`top`, `dump` and `cancel`, against a live watchdog."""

import io
import json
import threading
import time

import pytest
from click.testing import CliRunner
from rich.console import Console

import stallwatch
from stallwatch.cli import main
from stallwatch.monitor.overview import overview
from stallwatch.monitor.screen import draw
from stallwatch.store.cache import StoreCache
from stallwatch.tracking.steps import Step
from support import line_with, until


@pytest.fixture
def cli(place):
    return lambda *words: CliRunner().invoke(main, words, env={"STALLWATCH_STORE": place.url})


@pytest.fixture
def start(watch, place, cli):
    """Starts a run that hangs in a thread, and returns the list that its error will go to."""
    watchdog, over = watch(store=place.url), threading.Event()

    def start(name, id=None, waits_on=None, ids=None):
        errors, inside = [], threading.Event()

        def work():
            with stallwatch.waiting_on(waits_on) if waits_on else threading.Lock():
                inside.set()
                while not over.is_set():
                    time.sleep(0.02)  # stuck

        def call():
            try:
                with watchdog.run(name, id=id, ids=ids) as run:
                    run.step("fetch", agent="researcher").call(work)
            except stallwatch.StallError as error:
                errors.append(error)

        threading.Thread(target=call, daemon=True).start()
        inside.wait()
        until(lambda: cli("top").output.count("fetch") == len(watchdog.engine.runs))
        return errors

    start.watchdog = watchdog
    yield start
    over.set()
    until(lambda: not watchdog.engine.runs)


def test_top_lists_the_quietest_run_first_with_its_steps_and_waits(cli, start):
    assert "No run is open" in cli("top", "--once").output
    start("older", id="order-17", waits_on="critic")
    start("[red]newer\x1b[2J")
    view = json.loads(cli("top", "--json").output)
    older, newer = view["runs"]
    assert (older["id"], older["state"], newer["state"]) == ("order-17", "waiting", "running")
    assert older["steps"][0]["path"] == ["older", "researcher", "fetch"]
    assert older["steps"][0]["waiting_on"] == [{"names": ["critic"], "any": False}]
    page = cli("top", "--once").output
    assert page.index("researcher → fetch waits on critic") < page.index("[red]newer")
    assert "\x1b" not in page


@pytest.mark.parametrize(("width", "height"), [(60, 10), (80, 24), (200, 50)])
def test_top_fits_its_screen_and_counts_the_rest(world, store, width, height):
    worker = world.worker(stall_after=1)
    for number in range(30):
        run = worker.run(f"run {number} " * 9).open()
        for _ in range(number % 7):
            Step("step " * 30, run).open()
    world.advance(2)
    cached = StoreCache(store)
    cached.refresh()
    console = Console(file=io.StringIO(), width=width)
    console.print(draw(overview(cached, height), width, height))
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= height
    assert lines[0].startswith("30 runs, 1 process, 30 incidents")
    assert lines[-1].endswith("more, none quieter than these")


def test_dump_names_the_line_before_any_limit_and_alerts_nobody(cli, start):
    start("research", id="order-17")
    line = line_with("stuck", __file__)
    assert f"{line} in work" in cli("dump", "order-17").output
    [culprit] = json.loads(cli("dump", "research", "--json").output)["culprits"]
    assert (culprit["where"].endswith(line), culprit["blocked_on"]) == (True, "sleep")
    assert start.watchdog.opened == []


def test_the_commands_find_a_run_by_its_conversations_ids(cli, start):
    cancelled = start("support", ids={"thread_id": "chat-1", "user_id": 17})
    other = start("support", ids={"thread_id": "chat-2", "user_id": 17})
    [run] = json.loads(cli("top", "chat-1", "--json").output)["runs"]
    assert run["ids"] == {"thread_id": "chat-1", "user_id": "17"}
    assert cli("top", "user_id=17").output.count("thread_id=chat-") == 2
    assert "Ids: thread_id=chat-2, user_id=17" in cli("dump", " thread_id=chat-2").output
    assert '2 open runs go by "17"' in cli("cancel", "17").output
    assert cli("cancel", "chat-1").exit_code == 0
    assert (len(until(lambda: cancelled)), other) == (1, [])


def test_cancel_stops_that_run_and_no_other(cli, start):
    cancelled, other = start("research", id="order-17"), start("research")
    result = cli("cancel", "research")
    assert (result.exit_code, "give an id" in result.output) == (1, True)
    assert cli("cancel", "order-17").exit_code == 0
    [error] = until(lambda: cancelled)
    assert (error.incident.kind, other) == ("cancelled", [])


def test_an_unknown_run_a_silent_process_and_a_bad_store_are_errors(cli, world):
    Step("crunch", world.worker().run("frozen").open()).open()
    world.advance(0.25)
    for words, code, cause in [
        (("dump", "nothing"), 1, "no open run"),
        (("cancel", "frozen", "--timeout", "0.2"), 1, "It last had crunch open"),
        (("top", "--store", "mysql://127.0.0.1"), 2, "expected local"),
        (("monitor", "--stall-after", "soon"), 2, "stall_after"),
    ]:
        result = cli(*words)
        assert (result.exit_code, cause in result.output) == (code, True), result.output


def test_cancel_fails_and_says_what_is_still_running_if_the_run_does_not_stop(cli, watch, place):
    run = watch(store=place.url).run("stubborn").open()
    run.host.cancel = lambda run_id: True  # the order is taken, and never carried out
    step = Step("crunch", run).open()
    until(lambda: "crunch" in cli("top").output)
    result = cli("cancel", "stubborn", "--timeout", "3")
    step.close(), run.close()
    assert (result.exit_code, "Cancelled" in result.output) == (1, False)
    assert "is still running in" in result.output
    assert "with crunch open" in result.output
