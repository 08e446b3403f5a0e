"""Tool and model calls, as steps."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.string_utils import sanitize_tool_name

from stallwatch import Step
from stallwatch.adapter import UNKNOWN, Begin, current, guarded, reads_as_failure
from stallwatch_crewai.names import tool_name
from stallwatch_crewai.private import tool_call_info
from stallwatch_crewai.rejoin import claim
from stallwatch_crewai.shells import Work, as_step, is_at_work, work_of
from stallwatch_crewai.values import as_reply

_CHUNKS = frozenset({"llm_stream_chunk", "llm_thinking_chunk"})


def _agents_work(step: Step) -> Work | None:
    """An agent's calls hop between a pool's threads, so only its turns can put them in order."""
    return work_of(step) if step.agent is not None and step.kind not in ("tool", "model") else None


def _tool_step(name: str, parent: Step, input: object) -> Step:
    step = Step(name, parent, "tool", None, input)
    if work := _agents_work(parent):
        work.tools_turn = work.turn
        step.batch = "tool", work.turn
    return step


def _has_failed(result: object) -> bool:
    return isinstance(result, ToolFailure) or reads_as_failure(result)


def tool_step(tool: Any, /, *args: Any, **kwargs: Any) -> Step | None:
    if (parent := current()) is None or is_at_work(tool):
        return None
    step = _tool_step(tool_name(tool), parent, (args, kwargs) if args else kwargs)
    step.notes, step.adopt = Work(tool), as_reply
    if (work := _agents_work(parent)) and parent.retryable:
        work.unanswered, parent.retryable = True, False
    step.review = lambda result: setattr(step, "failed", _has_failed(result))
    if tool.max_usage_count is not None:  # past it, a retry would only get CrewAI's refusal
        step.retryable = tool.current_usage_count + 1 < tool.max_usage_count
    return step


def structured_tool_step(tool: Any, /, input: Any, *args: Any, **kwargs: Any) -> Step | None:
    return tool_step(tool, **input) if isinstance(input, dict) else tool_step(tool, input)


def model_step(model: Any, /, messages: Any = None, *args: Any, **kwargs: Any) -> Step | None:
    if (parent := current()) is None or is_at_work(model):
        return None
    name = getattr(model, "model", None)
    name = name if name and isinstance(name, str) else type(model).__name__
    step = Step(name, parent, "model", None, messages)
    step.notes = Work(model)
    if work := _agents_work(parent):
        work.turn += 1
        step.batch = "model", work.turn

    def review(reply: Any) -> None:
        if (calls := _tool_calls(reply)) is not None:
            step.input, step.output = None, calls  # the tool's step stands for this lap

    step.review, step.adopt = review, as_reply
    return step


def _tool_calls(reply: Any) -> object:
    """What a reply asks of tools, without the ids and the words around it."""
    if isinstance(reply, str):
        action = reply.partition("Action:")[2]
        return action if "Action Input:" in action else None
    if not isinstance(reply, list) or not reply:
        return None
    if (read := tool_call_info()) is None:
        return UNKNOWN
    return [info[1:] for info in map(read, reply) if info] or None


def wrap_call(begin: Begin, original: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.iscoroutinefunction(original):
        return as_step(begin, original)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (job := claim()) is None:
            return plain(*args, **kwargs)
        if job.instead is not None:
            return job.instead()

        def begin_in_job(*args: Any, **kwargs: Any) -> Step | None:
            if (step := begin(*args, **kwargs)) is not None:
                step.rejoin = job.rejoin
            return step

        return as_step(begin_in_job, original)(*args, **kwargs)

    plain = as_step(begin, original)
    return call


def wrap_tool_result(original: Callable[..., Any]) -> Callable[..., Any]:
    """CrewAI answers some calls itself: cached, refused and unknown ones. They are laps too."""

    def check(*args: Any, **details: Any) -> Any:
        parent = current()
        if parent and (work := _agents_work(parent)) and work.tools_turn != work.turn:
            with guarded("noting a tool call"):
                turn = work.tools_turn
                name = _known_name(work.owner, details["tool_name"])
                step = _tool_step(name, parent, details["tool_args"])
                work.tools_turn = turn  # the reply may have asked for more
                step.output, step.failed = details["result"], _has_failed(details["result"])
                if parent.order is None and parent.run.order is None:
                    step.open().close()
        return original(*args, **details)

    return check


def _known_name(agent: Any, asked: str) -> str:
    """A name that the model made up is its output, and so private."""
    tools = getattr(agent.agent_executor, "tools", None) or agent.tools or ()
    wanted = sanitize_tool_name(asked)
    known = (tool_name(tool) for tool in tools if sanitize_tool_name(tool.name) == wanted)
    return next(known, "unknown tool")


def starting_over(step: Step, *args: Any) -> AbstractContextManager[None]:
    """CrewAI's own retries are no livelock."""
    step.laps = None
    return nullcontext()


def wrap_event(original: Callable[..., Any]) -> Callable[..., Any]:
    """Every event passes here, on the thread that emits it."""

    def publish(source: Any, event: Any) -> Any:
        if getattr(event, "type", None) in _CHUNKS and (step := current()) is not None:
            with guarded("reading a chunk"):
                if getattr(event, "tool_call", None) is not None:
                    step.streamed()
                elif event.chunk.strip():
                    step.streamed(event.chunk)
        return original(source, event)

    return publish
