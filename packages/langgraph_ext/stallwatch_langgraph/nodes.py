"""Nodes, `Send` branches and functional `@task`s, as steps.

All of a node's calls to tasks share one superstep. A call starts a new batch only if the node has
taken the result of the call before it; until then they are a fan-out.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.constants import START

from stallwatch import StallError, Step
from stallwatch.adapter import Work, call_of, current, guarded, keep_results, next_try
from stallwatch_langgraph.graphs import NAMESPACE, Graph, open_nodes
from stallwatch_langgraph.values import Pulled, Pushed

_SCRATCHPAD, _RESUMING, _RESUME = "__pregel_scratchpad", "__pregel_resuming", "__resume__"
_COUNTERS = ("call_counter", "interrupt_counter", "subgraph_counter")
_batch: ContextVar[int] = ContextVar("stallwatch_task_batch", default=0)


class Node(Work):
    kind = "node"
    caller: Node | None = None  # of a `@task`
    results: dict[str, Any] | None = None  # of its own `@task`s by id, kept for a retry
    batch = failures = 0

    def begin(self, task: Any, /, *_: Any, **__: Any) -> Step | None:
        if task.name == START:
            return None
        metadata, pushed = task.config["metadata"], task.path[0] == "__pregel_push"
        channels = graph.channels if (graph := call_of(self.parent, Graph)) else None
        given = Pushed(task.input) if pushed else Pulled(task.input, channels)
        step = self.new_step(task.name, given)
        step.output = task.writes
        if pushed and task.path[-1] is True:
            step.batch, self.caller = _batch.get(), call_of(self.parent, Node)
        else:
            step.batch = metadata["langgraph_step"]
        self.namespace = metadata[NAMESPACE]
        return step

    def function(self) -> object:
        body = self.owner.proc.steps[0]
        return getattr(body, "func", None) or getattr(body, "afunc", None)

    def attempt(self, step: Step) -> Any:
        open_nodes[self.namespace] = step
        if step.attempts:
            with guarded("resuming a node"):
                self._rewind()
        elif self.caller and self.owner.id in (kept := self.caller.results or {}):
            return self.from_fallback(kept[self.owner.id])
        return self.proceed()

    def _rewind(self) -> None:
        """As after an interrupt, the task finds its answers, subgraphs and calls again."""
        settings = self.owner.config["configurable"]
        counters = {name: type(getattr(settings[_SCRATCHPAD], name))() for name in _COUNTERS}
        settings[_SCRATCHPAD] = dataclasses.replace(settings[_SCRATCHPAD], **counters)
        settings[_RESUMING] = True

    def counts(self) -> bool:
        """Whether the task has had an answer, a subgraph or a call, which it finds by number."""
        pad = self.owner.config["configurable"][_SCRATCHPAD]
        return any(getattr(pad, name)._counter is not None for name in _COUNTERS)

    def from_fallback(self, value: Any) -> Any:
        """Run the task with `value` in place of its body, so that its edges are still followed."""
        task = self.owner
        writers = task.proc.steps[-(len(task.writers) or 1) :]
        proc = type(task.proc)(RunnableLambda(lambda _: value), *writers, name=task.name)
        untimed = {"timeout": None} if hasattr(task, "timeout") else {}
        giving = dataclasses.replace(task, proc=proc, **untimed)
        return self.original(giving, *self.args[1:], **self.kwargs)

    def on_result(self, step: Step, result: Any) -> None:
        if self.caller and self.caller.results is not None:
            self.caller.results[self.owner.id] = result
            keep_results(step, for_parent=True)

    def on_end(self, step: Step) -> None:
        open_nodes.pop(self.namespace, None)
        # A node that swallowed our error has written, and a resume would take it as finished.
        # Replies to tool calls stay, since some may be those of finished tools.
        if step.interrupted and not any(_is_reply(value) for _, value in self.owner.writes):
            answers = [write for write in self.owner.writes if write[0] == _RESUME]
            self.owner.writes.clear()
            self.owner.writes.extend(answers)

    def next_batch(self, *_: object) -> None:
        self.batch += 1


def _is_reply(value: object) -> bool:
    return any(isinstance(m, ToolMessage) for m in (value if type(value) is list else [value]))


def wrap_retry_check(original: Callable[..., bool]) -> Callable[..., bool]:
    """A `RetryPolicy` is asked here, after each failed attempt, whether it covers the error."""

    def should_retry(policy: Any, error: Exception) -> bool:
        step = current()
        is_ours = isinstance(error, StallError) or (step and step.stopped)
        covered = not is_ours and original(policy, error)
        if covered and step and (node := call_of(step, Node)):
            with guarded("following a node's retry policy"):
                node.failures += 1
                if node.failures < policy.max_attempts:
                    pause = policy.initial_interval * policy.backoff_factor ** (node.failures - 1)
                    next_try(step, error, min(pause, policy.max_interval) + policy.jitter)
        return covered

    return should_retry


def wrap_task_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (node := call_of(current(), Node)) is None:
            return original(*args, **kwargs)
        if node.results is None:
            node.results = {}
        token = _batch.set(node.batch)  # the task runs in a copy of this context
        try:
            future = original(*args, **kwargs)
        finally:
            _batch.reset(token)
        with guarded("following a task's result"):
            _on_taken(future, node.next_batch)
        return future

    return call


def _on_taken(future: Any, then: Callable[..., None]) -> None:
    if asyncio.isfuture(future):  # it can't finish before its caller awaits
        future.add_done_callback(then)
        return

    def result(timeout: float | None = None, take: Any = future.result) -> Any:
        then()
        vars(future).pop("result", None)  # or a cycle would keep the task's result alive
        return take(timeout)

    future.result = result
