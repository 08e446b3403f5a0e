"""LangChain's tool and model calls, as steps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult, Generation, LLMResult
from langgraph.types import Command

from stallwatch import Step
from stallwatch.adapter import (
    UNKNOWN,
    current,
    guarded,
    mark_of,
    reads_as_failure,
    scope,
)
from stallwatch_langgraph.graphs import step_around

_SAMPLING = ("temperature", "top_p", "seed")


def _step(name: str, kind: str, input: object, metadata: Any, *callbacks: Any) -> Step | None:
    parent, mark = step_around(metadata, *callbacks)
    step = scope(name, kind, mark.watchdog if mark else None, input, parent=parent)
    if step is not None:
        step.kind = kind  # also where the call is a run of its own
    return step


def chain_step(
    chain: Any, input: Any, config: Any = None, *args: Any, **options: Any
) -> Step | None:
    """A runnable that is no graph is a run where it has the callback, and else no step at all."""
    if current() is not None or not config:
        return None
    parent, mark = step_around(config.get("metadata"), config.get("callbacks"))
    if parent is not None or mark is None:
        return None
    name = config.get("run_name") or chain.get_name()
    return scope(name, "chain", mark.watchdog, id=mark.id_for(input))


def chain_stream(read: Callable[..., Any], start: Any, *args: Any, **kwargs: Any) -> Any:
    step = chain_step(*args, **kwargs)
    return step and read(step, start, retry=False)


def fan_out(step: Step, runnable: Any = None, inputs: Any = (), *args: Any) -> Any:
    return step.fanning_out() if isinstance(inputs, list) and len(inputs) > 1 else nullcontext()


def tool_step(tool: Any, tool_input: Any, *args: Any, **options: Any) -> Step | None:
    callbacks, call_id = options.get("callbacks"), options.get("tool_call_id")
    step = _step(tool.name, "tool", tool_input, options.get("metadata"), callbacks, tool.callbacks)
    if step is None:
        return None
    if type(tool_input) is dict and hasattr(tool, "_filter_injected_args"):
        step.input = tool._filter_injected_args(tool_input)
    step.batch = call_id  # middleware that retries a call keeps its id
    if any(tag.startswith("retry:attempt") for tag in getattr(callbacks, "tags", ())):
        step.digest = mark_of(UNKNOWN)

    def adopt(value: Any) -> Any:
        if call_id is None or isinstance(value, ToolMessage | Command):
            return value
        content = value if isinstance(value, str | list) else str(value)
        return ToolMessage(content, tool_call_id=call_id, name=tool.name)

    def review(result: Any) -> None:
        is_message = isinstance(result, ToolMessage)
        step.failed = reads_as_failure(result.content if is_message else result)
        step.failed |= is_message and result.status == "error"

    step.adopt, step.review = adopt, review
    return step


def _model_step(
    model: Any, input: object, metadata: Any, callbacks: Any, options: Any
) -> Step | None:
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    name = name if isinstance(name, str) else type(model).__name__
    step = _step(name, "model", input, metadata, callbacks, model.callbacks)
    if step is not None:
        step.digest = mark_of([options, *(getattr(model, name, None) for name in _SAMPLING)])
    return step


def chat_step(
    model: Any, messages: Any, *args: Any, run_manager: Any = None, **options: Any
) -> Step | None:
    step = _model_step(
        model, messages, getattr(run_manager, "metadata", None), run_manager, options
    )
    if step is None:
        return None

    def adopt(value: Any) -> ChatResult:
        message = value if isinstance(value, BaseMessage) else AIMessage(value)
        return (
            value
            if isinstance(value, ChatResult)
            else ChatResult(generations=[ChatGeneration(message=message)])
        )

    def review(result: ChatResult) -> None:
        step.output = replies = [generation.message for generation in result.generations]
        if any(getattr(reply, "tool_calls", None) for reply in replies):
            step.input = None  # the tool's step stands for this lap

    step.adopt, step.review = adopt, review
    return step


def completion_step(
    model: Any, prompts: Any, stop: Any, run_managers: Any, **options: Any
) -> Step | None:
    manager = run_managers[0] if run_managers else None
    step = _model_step(model, prompts, getattr(manager, "metadata", None), manager, options)
    if step is not None:
        step.adopt = lambda text: LLMResult(generations=[[Generation(text=text)] for _ in prompts])
        step.review = lambda result: setattr(
            step, "output", [g[0].text for g in result.generations]
        )
    return step


def _stream_step(model: Any, input: Any, config: Any = None, **options: Any) -> Step | None:
    step = _model_step(
        model, input, (config or {}).get("metadata"), (config or {}).get("callbacks"), options
    )
    if step is not None:
        step.output = 0  # a running mark of the chunks
        step.adopt = lambda v: AIMessageChunk(content=getattr(v, "content", v))
    return step


def _note_chunk(step: Step, chunk: Any) -> None:
    with guarded("reading a chunk"):
        calls = [(call["name"], call["args"]) for call in getattr(chunk, "tool_call_chunks", ())]
        step.output = hash((step.output, str(chunk.text), *calls))


def model_stream(read: Callable[..., Any], start: Any, *args: Any, **kwargs: Any) -> Any:
    step = _stream_step(*args, **kwargs)
    return step and read(step, start, partial(_note_chunk, step))


def wrap_token(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the sync and the async manager: the latter's coroutine is handed back as it is."""

    def on_token(manager: Any, token: Any, **details: Any) -> Any:
        if (step := current()) is not None:
            if type(token) is str and token:
                if not token.isspace():
                    step.streamed(token)
            elif token or getattr(
                getattr(details.get("chunk"), "message", None), "tool_call_chunks", None
            ):
                step.streamed()
        return original(manager, token, **details)

    return on_token


def wrap_stream_event(original: Callable[..., Any]) -> Callable[..., Any]:
    def on_event(manager: Any, event: Any, **details: Any) -> Any:
        if (step := current()) is not None:
            with guarded("reading a stream event"):
                step.streamed((event.get("delta") or {}).get("text") or "")
        return original(manager, event, **details)

    return on_event
