"""Watching keeps none of the program's objects alive for longer than CrewAI does."""

import asyncio
import gc
import weakref

import pytest
from crewai.events import crewai_event_bus
from crewai.flow import Flow, listen, start
from crewai_ext.crews import KICKOFFS, clerk, crew_of, task_of

import stallwatch_crewai
from stallwatch import Run, Step
from support import PATIENCE
from support.idle_time import settle


class Big:
    def __str__(self):
        return "big"


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("native", [True, False], ids=["native", "react"])
def test_a_tools_locals_and_result_die_when_they_would_unwatched(watch, no_collector, native):
    def alive_in_the_next_task(watchdog):
        made = []

        def fetch(key):
            local, result = Big(), Big()
            made.extend(map(weakref.ref, (local, result)))
            return result

        def count(key):
            crewai_event_bus.flush(PATIENCE)
            settle()  # its threads drop an event only after they have reported on it
            return str([each() is not None for each in made])

        agents = clerk(fetch, native), clerk(count, role="Next")
        return crew_of(watchdog, *agents, cache=False).kickoff().raw

    assert alive_in_the_next_task(watch()) == alive_in_the_next_task(None)


def test_what_a_flow_method_drops_is_freed_at_once(watch, no_collector):
    class Load(Flow):
        _big: object = None

        @start()
        def load(self):
            self._big = Big()

        @listen(load)
        async def drop(self):
            held, self._big = weakref.ref(self._big), None
            return held() is None

    assert stallwatch_crewai.watch(Load(), watch()).kickoff() is True


def crews_of_each_kind(watchdog):
    for kickoff in KICKOFFS.values():
        agents = clerk(str, role="{topic} First"), clerk(str)
        crew = crew_of(None, task_of(agents[0], async_execution=True), agents[1])
        kickoff(stallwatch_crewai.watch(crew, watchdog) if watchdog else crew)
        yield from map(weakref.ref, (crew, *agents))


def flows_of_each_kind(watchdog):
    class Hire(Flow):
        @start()
        def hire(self):
            return crew_of(None, clerk(str)).kickoff().raw

    for kickoff in (Flow.kickoff, lambda flow: asyncio.run(flow.kickoff_async())):
        flow = Hire()
        kickoff(stallwatch_crewai.watch(flow, watchdog) if watchdog else flow)
        yield weakref.ref(flow)


@pytest.mark.parametrize("work", [crews_of_each_kind, flows_of_each_kind])
def test_nothing_of_a_finished_run_stays(watch, work):
    def survivors(watchdog):
        made = list(work(watchdog))
        crewai_event_bus.flush(PATIENCE)
        settle()
        gc.collect()
        return [each() is not None for each in made]

    survivors(None)  # CrewAI keeps the first of a process
    watchdog = watch()
    assert survivors(watchdog) == survivors(None)
    steps = [each for each in gc.get_objects() if issubclass(type(each), Step | Run)]
    assert [step for step in steps if step.run.host is watchdog.engine] == []
