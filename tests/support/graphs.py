"""Small LangGraph helpers."""

import asyncio

from langchain_core.callbacks import BaseCallbackHandler
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

from stallwatch_langgraph import StallwatchCallback

MODES = ["invoke", "stream", "ainvoke", "astream"]


def config(watchdog, **more):
    return {"callbacks": [StallwatchCallback(watchdog)], **more}


def in_lockstep(watchdog, **more):
    """`config`, with a look before each node, so that a loop always gets as many laps."""

    class Look(BaseCallbackHandler):
        run_inline = raise_error = True

        def on_chain_start(self, *args, **kwargs):
            watchdog.look()

    return {"callbacks": [StallwatchCallback(watchdog), Look()], **more}


def chat(server, **options):
    return ChatOpenAI(model="gpt-4o-mini", base_url=server.url, api_key="none", **options)


def line_of(schema, *nodes, **options):
    builder = StateGraph(schema).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile(**options)


def run(graph, given, options, mode):
    """The final state, whichever way the graph is called."""

    async def last_streamed():
        return [state async for state in graph.astream(given, options, stream_mode="values")][-1]

    if mode == "invoke":
        return graph.invoke(given, options)
    if mode == "stream":
        return list(graph.stream(given, options, stream_mode="values"))[-1]
    return asyncio.run(graph.ainvoke(given, options) if mode == "ainvoke" else last_streamed())
