import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.graph import START, StateGraph
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stallwatch import StallError
from stallwatch.integrations.otel import OpenTelemetry
from stallwatch_langgraph import StallwatchCallback
from support.alert_server import stall


class Traces:
    def __init__(self):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = provider.get_tracer("test").start_as_current_span
        self.plugin = OpenTelemetry(provider)

    @property
    def exported(self):
        return {span.name: span for span in self.exporter.get_finished_spans()}

    @property
    def stalled(self):
        spans = self.exported.values()
        return [s.name for s in spans for event in s.events if event.name == "stallwatch.stall"]


@pytest.fixture
def traces():
    return Traces()


def test_the_event_is_on_the_span_around_the_step_and_is_exported_at_once(simulate, traces):
    watchdog = simulate(plugins=[traces.plugin])
    with traces.span("request"), watchdog.run("job") as run:
        with run.step("fetch", input="private"):
            watchdog.advance(301, tick=100)
            [incident] = watchdog.opened
            early = traces.exported["stallwatch.stall"]
        watchdog.advance(1)
        assert watchdog.resolved
    request = traces.exported["request"]
    assert [event.name for event in request.events] == ["stallwatch.stall", "stallwatch.resolved"]
    assert early.parent.span_id == request.context.span_id
    facts = request.events[0].attributes
    assert (facts["stallwatch.id"], facts["stallwatch.path"]) == (incident.id, ("job", "fetch"))
    assert "private" not in str(dict(facts))


def test_a_span_started_inside_the_step_wins(watch, traces):
    watchdog = watch(stall_after=0.5, plugins=[traces.plugin])
    with traces.span("request"), watchdog.run("job") as run, run.step("fetch"), traces.span("sql"):
        watchdog.wait_for()
    assert traces.stalled == ["sql"]


@pytest.mark.parametrize("mode", ["sync", "async", "sync node in an async run"])
def test_a_span_started_inside_a_graphs_node_wins(watch, traces, mode):
    def node(state):
        with traces.span("inner"):
            watchdog.wait_for()

    async def async_node(state):
        with traces.span("inner"):
            await asyncio.get_running_loop().run_in_executor(pool, watchdog.wait_for)

    watchdog = watch(stall_after=0.5, plugins=[traces.plugin])
    graph = StateGraph(dict).add_node("n", async_node if mode == "async" else node)
    graph, config = (
        graph.add_edge(START, "n").compile(),
        {"callbacks": [StallwatchCallback(watchdog)]},
    )
    with traces.span("request"), ThreadPoolExecutor() as pool:
        graph.invoke({}, config) if mode == "sync" else asyncio.run(graph.ainvoke({}, config))
    assert traces.stalled == ["inner"]


def test_the_event_is_added_before_recovery_ends_the_span(watch, traces):
    watchdog = watch(stall_after=0.5, on_stall="abort", plugins=[traces.plugin])
    with pytest.raises(StallError), watchdog.run("job") as run, run.step("s"), traces.span("sql"):
        threading.Event().wait(60)
    assert traces.stalled == ["sql"]


def test_an_incident_with_no_step_gets_a_span_of_its_own(watch, traces):
    watchdog = watch(plugins=[traces.plugin])
    watchdog.engine.publish(stall(kind="process_lost"))
    assert watchdog.opened
    assert traces.exported["stallwatch.process_lost"].parent is None
