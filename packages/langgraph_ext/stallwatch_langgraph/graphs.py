"""Graphs, their supersteps and their nodes, as steps."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels.named_barrier_value import NamedBarrierValue, NamedBarrierValueAfterFinish
from langgraph.constants import START

from stallwatch import Run, Step, default_watchdog
from stallwatch.adapter import (
    UNKNOWN,
    Mark,
    State,
    aiterate,
    closing_stream,
    current,
    fault,
    guarded,
    iterate,
    latest,
    mark_of,
    scope,
)
from stallwatch_langgraph.callback import ours_among, without_ours
from stallwatch_langgraph.functional import BATCH
from stallwatch_langgraph.values import Pulled, Pushed

RUN_ID = "stallwatch_run_id"
NAMESPACE = "langgraph_checkpoint_ns"

watch_everything = False
# Open nodes by namespace, for threads that were handed only a config.
_nodes: dict[str, Step] = {}


def step_around(metadata: Any, *callbacks: Any) -> tuple[Step | None, Mark | None]:
    """The step that a call is made in, and ours among its callbacks."""
    ours = next(ours_among(*callbacks), None)
    parent = current() or (_nodes.get(metadata.get(NAMESPACE)) if metadata else None)
    return parent, ours


def _graph_step(graph: Any, input: object, config: Any) -> tuple[Step | None, Any]:
    if (invoked := current()) is not None and invoked.notes is graph:
        invoked.notes = None
        return None, config  # `invoke` has opened the step
    with guarded("opening a run"):
        given, own, around = config or {}, graph.config or {}, var_child_runnable_config.get() or {}
        callbacks = given.get("callbacks")
        metadata = given.get("metadata") or {}
        parent, mark = step_around(
            metadata, callbacks, own.get("callbacks"), around.get("callbacks")
        )
        watchdog = mark.watchdog if mark else None
        if watchdog is None and parent is None and watch_everything:
            watchdog = default_watchdog()
        name = given.get("run_name") or own.get("run_name") or graph.get_name()
        if name == "LangGraph" and parent is not None:
            name = parent.name
        run_id = metadata.get(RUN_ID) or (mark and mark.id_for(input)) or given.get("run_id")
        step = scope(name, "graph", watchdog, State(input), id=run_id, parent=parent)
        if next(ours_among(callbacks), None):
            config = {**given, "callbacks": without_ours(callbacks)}
        return step, config
    return None, config


def wrap_invoke(original: Callable[..., Any]) -> Callable[..., Any]:
    """`invoke` reads `stream`, but a step of its own spares it the stream's cost for each item."""

    def invoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        step, config = _graph_step(self, input, config)
        with _invoking(step, self):
            return original(self, input, config, **options)

    return invoke


def wrap_ainvoke(original: Callable[..., Any]) -> Callable[..., Any]:
    async def ainvoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        step, config = _graph_step(self, input, config)
        with _invoking(step, self):
            return await original(self, input, config, **options)

    return ainvoke


def _invoking(step: Step | None, graph: Any) -> AbstractContextManager[object]:
    if step is None:
        return nullcontext()
    step.notes = graph
    return step


def wrap_stream(original: Callable[..., Any]) -> Callable[..., Any]:
    def stream(self: Any, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        step, config = _graph_step(self, input, config)
        make = partial(original, self, input, config, **options)
        yield from make() if step is None else iterate(step, make, retry=False)

    return stream


def wrap_astream(original: Callable[..., Any]) -> Callable[..., Any]:
    async def astream(
        self: Any, input: Any, config: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        step, config = _graph_step(self, input, config)
        make = partial(original, self, input, config, **options)
        async with closing_stream(
            make() if step is None else aiterate(step, make, retry=False)
        ) as chunks:
            async for chunk in chunks:
                yield chunk

    return astream


def wrap_tick(original: Callable[..., bool]) -> Callable[..., bool]:
    def tick(loop: Any, *args: Any, **kwargs: Any) -> bool:
        more = original(loop, *args, **kwargs)
        if (graph := current()) is not None:
            with guarded("reading a graph's state"):
                if more:
                    _note_superstep(graph, loop)
                elif loop.status == "done":
                    _note_unfired_joins(graph.run, loop)
        return more

    return tick


def _note_superstep(graph: Step, loop: Any) -> None:
    if type(graph) is Run and graph.queue_depth is None:
        graph.queue_depth = partial(_queue_depth, weakref.ref(loop))
    keys, channels = loop.stream_keys, loop.channels
    if type(keys) is str:
        keys = (keys,)
    graph.notes = mark_of(
        {key: latest(key, channels[key].get()) for key in keys if channels[key].is_available()}
    )


def _queue_depth(reference: Any) -> int:
    """Tasks of this superstep that `max_concurrency` holds back."""
    tasks = list(loop.tasks.values()) if (loop := reference()) else []
    return sum(
        not task.writes and task.config["metadata"][NAMESPACE] not in _nodes for task in tasks
    )


def _note_unfired_joins(run: Run, loop: Any) -> None:
    for name, channel in loop.channels.items():
        joins = isinstance(channel, NamedBarrierValue | NamedBarrierValueAfterFinish)
        if joins and channel.seen and (missing := channel.names - channel.seen):
            run.dead_end(name.rpartition(":")[2], sorted(channel.seen), sorted(missing))


def _node_step(task: Any) -> tuple[Step, str] | None:
    if (parent := current()) is None or task.name == START:
        return None
    try:
        metadata, path = task.config["metadata"], task.path
        pushed = path[0] == "__pregel_push"
        step = Step(task.name, parent, "node", None, (Pushed if pushed else Pulled)(task.input))
        step.output = task.writes
        if pushed and path[-1] is True:
            step.batch = BATCH.get()
        else:
            step.batch = metadata["langgraph_step"]
            step.digest = parent.notes if type(parent.notes) is int else mark_of(UNKNOWN)
        _nodes[metadata[NAMESPACE]] = step
        return step, metadata[NAMESPACE]
    except Exception as error:
        fault("opening a node", error)
        return None


def _giving(task: Any, value: object) -> Any:
    """The task with `value` in place of its body, so that its edges are still followed."""
    writers = task.proc.steps[-(len(task.writers) or 1) :]
    proc = type(task.proc)(RunnableLambda(lambda _: value), *writers, name=task.name)
    return dataclasses.replace(task, proc=proc, timeout=None)


def wrap_node(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_node(task: Any, *args: Any, **kwargs: Any) -> Any:
        if (node := _node_step(task)) is None:
            return original(task, *args, **kwargs)
        step, key = node
        step.adopt = lambda value: original(_giving(task, value), *args, **kwargs)
        try:
            return step.call(original, task, *args, **kwargs)
        finally:
            _nodes.pop(key, None)

    return run_node


def wrap_async_node(original: Callable[..., Any]) -> Callable[..., Any]:
    async def run_node(task: Any, *args: Any, **kwargs: Any) -> Any:
        if (node := _node_step(task)) is None:
            return await original(task, *args, **kwargs)
        step, key = node
        step.adopt = lambda value: original(_giving(task, value), *args, **kwargs)
        try:
            return await step.acall(original, task, *args, **kwargs)
        finally:
            _nodes.pop(key, None)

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
