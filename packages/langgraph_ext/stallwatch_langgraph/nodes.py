"""Nodes, `Send` branches and functional tasks, as steps."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable
from typing import Any

from langchain_core.runnables import RunnableLambda
from langgraph.constants import START

from stallwatch import Step
from stallwatch.adapter import UNKNOWN, begun, current, guarded, mark_of
from stallwatch_langgraph import functional
from stallwatch_langgraph.graphs import NAMESPACE, open_nodes
from stallwatch_langgraph.values import Pulled, Pushed

_SCRATCHPAD, _RESUMING = "__pregel_scratchpad", "__pregel_resuming"


def _node_step(task: Any) -> Step | None:
    if (parent := current()) is None or task.name == START:
        return None
    metadata, path = task.config["metadata"], task.path
    pushed = path[0] == "__pregel_push"
    step = Step(task.name, parent, "node", None, (Pushed if pushed else Pulled)(task.input))
    step.output = task.writes
    if pushed and path[-1] is True:
        functional.note_call(step, parent, task.id)
    else:
        step.batch = metadata["langgraph_step"]
        step.digest = parent.notes if type(parent.notes) is int else mark_of(UNKNOWN)
    open_nodes[metadata[NAMESPACE]] = step
    return step


def _giving(task: Any, value: object) -> Any:
    """The task with `value` in place of its body, so that its edges are still followed."""
    writers = task.proc.steps[-(len(task.writers) or 1) :]
    proc = type(task.proc)(RunnableLambda(lambda _: value), *writers, name=task.name)
    return dataclasses.replace(task, proc=proc, timeout=None)


def _rewind(task: Any) -> None:
    """As after an interrupt, the task finds its answers, subgraphs and calls where they were."""
    settings = task.config["configurable"]
    names = ("call_counter", "interrupt_counter", "subgraph_counter")
    counters = {name: itertools.count().__next__ for name in names}
    settings[_SCRATCHPAD] = dataclasses.replace(settings[_SCRATCHPAD], **counters)
    settings[_RESUMING] = True


def _attempt(original: Callable[..., Any], task: Any, args: Any, kwargs: Any) -> Any:
    if (step := current()) is not None:
        if step.attempts:
            with guarded("resuming a node"):
                _rewind(task)
        elif step.review is not None and (kept := functional.kept_result(step, task.id)):
            task = _giving(task, kept[0])
    return original(task, *args, **kwargs)


def wrap_node(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_node(task: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := begun(_node_step, task)) is None:
            return original(task, *args, **kwargs)
        step.adopt = lambda value: original(_giving(task, value), *args, **kwargs)
        try:
            return step.call(_attempt, original, task, args, kwargs)
        finally:
            open_nodes.pop(task.config["metadata"][NAMESPACE], None)

    return run_node


def wrap_async_node(original: Callable[..., Any]) -> Callable[..., Any]:
    async def run_node(task: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := begun(_node_step, task)) is None:
            return await original(task, *args, **kwargs)
        step.adopt = lambda value: original(_giving(task, value), *args, **kwargs)
        try:
            return await step.acall(_attempt, original, task, args, kwargs)
        finally:
            open_nodes.pop(task.config["metadata"][NAMESPACE], None)

    return run_node


def wrap_retry_check(original: Callable[..., bool]) -> Callable[..., bool]:
    def should_retry(*args: Any, **kwargs: Any) -> bool:
        if (node := current()) is not None:
            node.laps = None  # the framework's own retries are no livelock
            if node.io is not None and (error := sys.exception()) is not None:
                with guarded("noting a failed request"):
                    node.io.failed(error)  # and add no attempts to a model call
        return original(*args, **kwargs)

    return should_retry
