"""Every place in LangGraph and LangChain that is wrapped. A wrapper acts only in watched runs."""

from __future__ import annotations

from functools import cache, partial

from stallwatch.adapter import (
    AFTER_THE_WORK,
    PASS_THROUGH,
    Seams,
    Wrapper,
    aiterate,
    as_scope,
    as_step,
    as_stream,
    inside,
    iterate,
)
from stallwatch_langgraph import calls, functional, graphs, nodes, values

seams = Seams("langgraph")

_CHAT = "langchain_core.language_models.chat_models:BaseChatModel"
_LLM = "langchain_core.language_models.llms:BaseLLM"
_RUNNABLES = "langchain_core.runnables.base"
_TOOL = "langchain_core.tools.base:BaseTool"
_MANAGER = "langchain_core.callbacks.manager"
_LIMITER = "langchain_core.rate_limiters:InMemoryRateLimiter"

_WRAPPERS: dict[str, dict[str, Wrapper]] = {
    "watching graphs": {
        "langgraph.pregel.main:Pregel.invoke": graphs.wrap_invoke,
        "langgraph.pregel.main:Pregel.ainvoke": graphs.wrap_ainvoke,
        "langgraph.pregel.main:Pregel.stream": graphs.wrap_stream,
        "langgraph.pregel.main:Pregel.astream": graphs.wrap_astream,
    },
    "watching nodes": {
        "langgraph.pregel._runner:run_with_retry": nodes.wrap_node,
        "langgraph.pregel._runner:arun_with_retry": nodes.wrap_async_node,
    },
    "finding dead ends and loops of nodes": {
        "langgraph.pregel._loop:PregelLoop.tick": graphs.wrap_tick,
    },
    "telling retries from loops": {
        "langgraph.pregel._retry:_should_retry_on": nodes.wrap_retry_check,
    },
    "finding loops of tasks": {
        "langgraph.pregel._runner:_call": functional.wrap_call,
        "langgraph.pregel._runner:_acall": functional.wrap_call,
    },
    "watching chains": {
        f"{_RUNNABLES}:{kind}.{method}": wrapper
        for kind in ("RunnableSequence", "RunnableParallel", "RunnableLambda")
        for method, wrapper in {
            "invoke": as_scope(calls.chain_step),
            "ainvoke": as_scope(calls.chain_step),
            "stream": as_stream(partial(calls.chain_stream, iterate), awaited=False),
            "astream": as_stream(partial(calls.chain_stream, aiterate)),
        }.items()
    },
    "telling a batch from a loop": {
        place: inside(calls.fan_out)
        for owner, methods in {
            f"{_RUNNABLES}:Runnable": ("batch", "abatch"),
            f"{_RUNNABLES}:RunnableSequence": ("batch", "abatch"),
            _CHAT: ("generate", "agenerate"),
        }.items()
        for place in (f"{owner}.{method}" for method in methods)
    },
    "watching tools": {
        f"{_TOOL}.run": as_step(calls.tool_step),
        f"{_TOOL}.arun": as_step(calls.tool_step),
    },
    "watching model calls": {
        f"{_CHAT}._generate_with_cache": as_step(calls.chat_step),
        f"{_CHAT}._agenerate_with_cache": as_step(calls.chat_step),
        f"{_CHAT}.stream": as_stream(partial(calls.model_stream, iterate), awaited=False),
        f"{_CHAT}.astream": as_stream(partial(calls.model_stream, aiterate)),
        f"{_LLM}._generate_helper": as_step(calls.completion_step),
        f"{_LLM}._agenerate_helper": as_step(calls.completion_step),
    },
    "counting tokens as progress": {
        f"{_MANAGER}:CallbackManagerForLLMRun.on_llm_new_token": calls.wrap_token,
        f"{_MANAGER}:AsyncCallbackManagerForLLMRun.on_llm_new_token": calls.wrap_token,
        f"{_MANAGER}:CallbackManagerForLLMRun.on_stream_event": calls.wrap_stream_event,
        f"{_MANAGER}:AsyncCallbackManagerForLLMRun.on_stream_event": calls.wrap_stream_event,
    },
    "excusing the rate limiter's pauses": {
        f"{_LIMITER}.acquire": inside(lambda step, *_: step.paused()),
        f"{_LIMITER}.aacquire": inside(lambda step, *_: step.paused()),
    },
}


def attach_to_loaded() -> None:
    """In `graph.stream(x, {"callbacks": [StallwatchCallback()]})` the method is looked up before
    the callback is made, so this has to be done at import."""
    seams.wrap_all(_WRAPPERS, only_loaded=True)


@cache
def attach() -> None:
    values.register()
    PASS_THROUGH.update(
        (
            "langgraph.prebuilt.tool_node",
            "langchain_core.tools.base",
            "langchain_core.runnables.config",
        )
    )
    AFTER_THE_WORK.update(f"langgraph.graph._branch.BranchSpec.{n}" for n in ("_route", "_aroute"))
    seams.wrap_all(_WRAPPERS)


def install() -> None:
    """Watch every graph in this process, with the default watchdog."""
    attach()
    graphs.watch_everything = True
