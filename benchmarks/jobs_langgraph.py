"""LangGraph's jobs for `apart`. Nothing here imports stallwatch for the bare variant."""

import asyncio
import itertools
from typing import TypedDict

from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph

STEPS, TOKENS, TOOL_CALLS = 300, 3000, 50


class State(TypedDict, total=False):
    count: int
    messages: list
    document: str


class Empty(BaseCallbackHandler):
    run_inline = True


def callbacks(variant):
    if variant in ("bare", "an empty callback"):
        return [] if variant == "bare" else [Empty()]
    if variant == "OpenInference":
        from openinference.instrumentation import OITracer, TraceConfig
        from openinference.instrumentation.langchain._tracer import OpenInferenceTracer
        from opentelemetry.sdk.trace import TracerProvider

        tracer = OITracer(TracerProvider().get_tracer("benchmark"), TraceConfig())
        return [OpenInferenceTracer(tracer, False)]
    from stallwatch import Watchdog
    from stallwatch_langgraph import StallwatchCallback

    policy = "retry" if variant == "stallwatch, recovery on" else "alert"
    callback = StallwatchCallback(Watchdog(on_stall=policy))
    if variant == "unwatched, beside a watchdog":
        counter(add, route).invoke({"count": STEPS}, {"callbacks": [callback]})
        return []
    return [callback]


def add(state):
    return {"count": state["count"] + 1}


async def async_add(state):
    return add(state)


def route(state):
    return END if state["count"] >= STEPS else "add"


async def async_route(state):
    return route(state)


def counter(node, router, **options):
    builder = StateGraph(State).add_node("add", node).add_edge(START, "add")
    return builder.add_conditional_edges("add", router).compile(**options)


def sync_steps(variant):
    graph, config = counter(add, route), {"callbacks": callbacks(variant)}
    return lambda: graph.invoke({"count": 0}, config)


def async_steps(variant):
    graph, config = counter(async_add, async_route), {"callbacks": callbacks(variant)}
    return lambda: asyncio.run(graph.ainvoke({"count": 0}, config))


def checkpointed_steps(variant):
    config = {"callbacks": callbacks(variant), "configurable": {"thread_id": "1"}}
    return lambda: counter(add, route, checkpointer=InMemorySaver()).invoke({"count": 0}, config)


def words(count, seed=0):
    return [f"word{number * 7919 % 10007} " for number in range(seed, seed + count)]


class Instant(BaseChatModel):
    """Streams `TOKENS` tokens, or asks for one page after another."""

    @property
    def _llm_type(self):
        return "instant"

    def _stream(self, messages, *args, **options):
        for word in words(TOKENS):
            yield ChatGenerationChunk(message=AIMessageChunk(word))

    async def _astream(self, messages, *args, **options):
        for chunk in self._stream(messages):
            yield chunk

    def _generate(self, messages, *args, **options):
        page = len(messages) // 2
        calls = [{"name": "read", "args": {"page": page}, "id": str(page)}] * (page < TOOL_CALLS)
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])

    def bind_tools(self, tools, **options):
        return self


def talking(node):
    return StateGraph(State).add_node("talk", node).add_edge(START, "talk").compile()


def messages(variant):
    graph = talking(lambda _: {"document": Instant().invoke("go").content})
    config = {"callbacks": callbacks(variant)}
    return lambda: sum(1 for _ in graph.stream({}, config, stream_mode="messages"))


def async_messages(variant):
    async def talk(_):
        return {"document": (await Instant().ainvoke("go")).content}

    async def read():
        async for _ in graph.astream({}, config, stream_mode="messages"):
            pass

    graph, config = talking(talk), {"callbacks": callbacks(variant)}
    return lambda: asyncio.run(read())


def model_stream(variant):
    graph = talking(lambda _: {"count": sum(1 for _ in Instant().stream("go"))})
    config = {"callbacks": callbacks(variant)}
    return lambda: graph.invoke({}, config)


def agent(variant):
    pages = ["".join(words(560, seed))[:5000] for seed in range(0, 600 * TOOL_CALLS, 600)]
    serial = itertools.count()

    @tool
    def read(page: int) -> str:
        """Read a page."""
        return f"{next(serial)} {pages[page]}"  # a new string, whose hash isn't cached

    graph, config = create_agent(Instant(), [read]), {"callbacks": callbacks(variant)}
    return lambda: graph.invoke({"messages": "go"}, config)
