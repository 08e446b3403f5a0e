"""Graphs, their supersteps and their nodes, as steps."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels.named_barrier_value import NamedBarrierValue, NamedBarrierValueAfterFinish

from stallwatch import Run, Step, default_watchdog
from stallwatch.adapter import (
    Mark,
    State,
    aiterate,
    closing_stream,
    current,
    guarded,
    iterate,
    latest,
    mark_of,
    scope,
)
from stallwatch_langgraph.callback import ours_among, without_ours
from stallwatch_langgraph.values import own_settings

RUN_ID = "stallwatch_run_id"
NAMESPACE = "langgraph_checkpoint_ns"
_RUNTIME = "__pregel_runtime"

watch_everything = False
# Open nodes by namespace, for threads that were handed only a config.
open_nodes: dict[str, Step] = {}


def step_around(metadata: Any, *callbacks: Any) -> tuple[Step | None, Mark | None]:
    """The step that a call is made in, and ours among its callbacks."""
    ours = next(ours_among(*callbacks), None)
    parent = current() or (open_nodes.get(metadata.get(NAMESPACE)) if metadata else None)
    return parent, ours


def _graph_step(graph: Any, input: object, config: Any, options: Any) -> tuple[Step | None, Any]:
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
        if step is not None and step.parent is not None:
            step.digest = mark_of((own_settings(given), options.get("context")))
        if next(ours_among(callbacks), None):
            config = {**given, "callbacks": without_ours(callbacks)}
        return step, config
    return None, config


def wrap_invoke(original: Callable[..., Any]) -> Callable[..., Any]:
    """`invoke` reads `stream`, but a step of its own spares it the stream's cost for each item."""

    def invoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        step, config = _graph_step(self, input, config, options)
        with _invoking(step, self):
            return original(self, input, config, **options)

    return invoke


def wrap_ainvoke(original: Callable[..., Any]) -> Callable[..., Any]:
    async def ainvoke(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        step, config = _graph_step(self, input, config, options)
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
        step, config = _graph_step(self, input, config, options)
        make = partial(original, self, input, config, **options)
        yield from make() if step is None else iterate(step, make, retry=False)

    return stream


def wrap_astream(original: Callable[..., Any]) -> Callable[..., Any]:
    async def astream(
        self: Any, input: Any, config: Any = None, **options: Any
    ) -> AsyncIterator[Any]:
        step, config = _graph_step(self, input, config, options)
        make = partial(original, self, input, config, **options)
        async with closing_stream(
            make() if step is None else aiterate(step, make, retry=False)
        ) as chunks:
            async for chunk in chunks:
                yield chunk

    return astream


def wrap_tick(original: Callable[..., bool]) -> Callable[..., bool]:
    def tick(loop: Any, *args: Any, **kwargs: Any) -> bool:
        if (graph := current()) is not None and graph.notes is None:
            with guarded("following a graph's custom stream"):
                _follow_custom_stream(loop.config["configurable"])
        more = original(loop, *args, **kwargs)
        if graph is not None:
            with guarded("reading a graph's state"):
                if more:
                    _note_superstep(graph, loop)
                elif loop.status == "done":
                    _note_unfired_joins(graph.run, loop)
        return more

    return tick


def _follow_custom_stream(settings: dict[str, Any]) -> None:
    """What a node streams is progress if it is new. "Still waiting" is only a sign of life."""
    runtime, last = settings[_RUNTIME], None

    def write(chunk: Any) -> Any:
        nonlocal last
        if (step := current()) is not None:
            before, last = last, mark_of(chunk)
            step.heartbeat() if last == before else step.streamed()
        return runtime.stream_writer(chunk)

    settings[_RUNTIME] = runtime.override(stream_writer=write)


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
        not task.writes and task.config["metadata"][NAMESPACE] not in open_nodes for task in tasks
    )


def _note_unfired_joins(run: Run, loop: Any) -> None:
    for name, channel in loop.channels.items():
        joins = isinstance(channel, NamedBarrierValue | NamedBarrierValueAfterFinish)
        if joins and channel.seen and (missing := channel.names - channel.seen):
            run.dead_end(name.rpartition(":")[2], sorted(channel.seen), sorted(missing))
