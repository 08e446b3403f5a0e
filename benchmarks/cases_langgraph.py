"""LangGraph: 1,000 trivial steps, 5,000 tokens, and an agent with 50 tool calls."""

import asyncio
import logging
import random
from typing import TypedDict

from harness import compared
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import END, START, StateGraph
from langgraph.types import TimeoutPolicy

STEPS = 1000
OURS = {
    "stallwatch": {},
    "stallwatch, all on": {
        "on_stall": "recover",
        "silent_after": "auto",
        "caps": {"time": "1h", "model_calls": 10**6, "tool_calls": 10**6, "tokens": 10**9},
    },
}
VARIANTS = ("bare", *OURS, "not watched, beside a watchdog", "an empty callback", "OpenInference")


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


def config(variant):
    if variant == "an empty callback":
        return {"callbacks": [Empty()]}
    if variant == "OpenInference":
        from openinference.instrumentation import OITracer, TraceConfig
        from openinference.instrumentation.langchain._tracer import OpenInferenceTracer
        from opentelemetry.sdk.trace import TracerProvider

        logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # it warns of each long prompt
        tracer = OITracer(TracerProvider().get_tracer("benchmark"), TraceConfig())
        return {"callbacks": [OpenInferenceTracer(tracer, False)]}
    if variant in OURS or "watchdog" in variant:
        from stallwatch import Watchdog
        from stallwatch_langgraph import StallwatchCallback

        config.callback = StallwatchCallback(Watchdog(**OURS.get(variant, {})))
    return {"callbacks": [config.callback] if variant in OURS else []}


@compared(*VARIANTS)
def sync_steps(variant):
    graph, options = counter(add, route), config(variant)
    return lambda: graph.invoke({"count": 0}, options)


@compared(*VARIANTS, "LangGraph's idle timeout")
def async_steps(variant):
    timeout = {"timeout": TimeoutPolicy(idle_timeout=300)} if "timeout" in variant else {}
    graph, options = counter(async_add, async_route, **timeout), config(variant)
    return lambda: asyncio.run(graph.ainvoke({"count": 0}, options))


@compared("stallwatch, small state", "10,000 messages", "10 MB")
def large_state(variant):
    graph, options = counter(add, route), config("stallwatch")
    state = {
        "10,000 messages": {"messages": [HumanMessage(str(n)) for n in range(10_000)]},
        "10 MB": {"document": "x" * 10_000_000},
    }.get(variant, {})
    return lambda: graph.invoke({"count": 0, **state}, options)


@compared(*VARIANTS)
def tokens(variant):
    llm = FakeListChatModel(responses=[" ".join(map(str, range(1300)))[:5000]])
    builder = StateGraph(State).add_node("talk", lambda _: {"count": len(llm.invoke("go").text)})
    graph, options = builder.add_edge(START, "talk").compile(), config(variant)

    def job():
        assert sum(1 for _ in graph.stream({}, options, stream_mode="messages")) >= 5000

    return job


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


@compared(*VARIANTS)
def agent(variant):
    from langchain.agents import create_agent

    dice, options = random.Random(1), config(variant)
    words = ["".join(dice.choices("etaoinshrdlu", k=dice.randint(2, 9))) for _ in range(3000)]
    pages = [" ".join(dice.choices(words, k=900))[:5000] for _ in range(50)]

    def read_page(number: int) -> str:
        """Read one page."""
        return pages[number]

    def script():
        while True:
            for number in range(len(pages)):
                call = {"name": "read_page", "args": {"number": number}, "id": f"call_{number}"}
                yield AIMessage("", tool_calls=[call])
            yield AIMessage("done")

    reader = create_agent(Scripted(messages=script()), [read_page])

    def job():
        assert len(reader.invoke({"messages": "Read."}, options)["messages"]) == 102

    return job
