"""LangGraph: 1,000 trivial steps, and 5,000 tokens."""

import asyncio
from typing import TypedDict

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage
from langgraph.graph import END, START, StateGraph
from langgraph.types import TimeoutPolicy

from stallwatch import Watchdog
from stallwatch_langgraph import StallwatchCallback

STEPS = 1000


class State(TypedDict, total=False):
    count: int
    messages: list
    document: str


class Empty(BaseCallbackHandler):
    run_inline = True


def add(state):
    return {"count": state["count"] + 1}


async def async_add(state):
    return add(state)


def route(state):
    return END if state["count"] >= STEPS else "add"


async def async_route(state):
    return route(state)


def counter(node, router, **options):
    builder = StateGraph(State).add_node("add", node, **options).add_edge(START, "add")
    return builder.add_conditional_edges("add", router).compile()


def callbacks():
    from openinference.instrumentation import OITracer, TraceConfig
    from openinference.instrumentation.langchain._tracer import OpenInferenceTracer
    from opentelemetry.sdk.trace import TracerProvider

    tracer = OITracer(TracerProvider().get_tracer("benchmark"), TraceConfig())
    return {
        "bare": [],
        "an empty callback": [Empty()],
        "OpenInference": [OpenInferenceTracer(tracer, False)],
        "stallwatch": [StallwatchCallback(Watchdog())],
        "stallwatch, recovery on": [StallwatchCallback(Watchdog(on_stall="retry"))],
    }


def sync_steps():
    graph = counter(add, route)
    return {
        label: lambda handlers=handlers: graph.invoke({"count": 0}, {"callbacks": handlers})
        for label, handlers in callbacks().items()
    }


def async_steps():
    def job(graph, handlers):
        return lambda: asyncio.run(graph.ainvoke({"count": 0}, {"callbacks": handlers}))

    graph = counter(async_add, async_route)
    timed = counter(async_add, async_route, timeout=TimeoutPolicy(idle_timeout=300))
    variants = {label: job(graph, handlers) for label, handlers in callbacks().items()}
    return variants | {"LangGraph's idle timeout": job(timed, [])}


def large_state():
    graph, config = counter(add, route), {"callbacks": [StallwatchCallback(Watchdog())]}
    states = {
        "stallwatch, small state": {},
        "stallwatch, 10,000 messages": {"messages": [HumanMessage(str(n)) for n in range(10_000)]},
        "stallwatch, 10 MB": {"document": "x" * 10_000_000},
    }
    return {
        label: lambda state=state: graph.invoke({"count": 0, **state}, config)
        for label, state in states.items()
    }


def tokens():
    llm = FakeListChatModel(responses=[" ".join(map(str, range(1300)))[:5000]])
    builder = StateGraph(State).add_node("talk", lambda _: {"count": len(list(llm.stream("go")))})
    graph = builder.add_edge(START, "talk").compile()
    return {
        label: lambda handlers=handlers: graph.invoke({}, {"callbacks": handlers})
        for label, handlers in callbacks().items()
        if "recovery" not in label
    }
