"""Graphs and chains as runs, and what a graph's supersteps show."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels.named_barrier_value import NamedBarrierValue, NamedBarrierValueAfterFinish

from stallwatch import Run, Step
from stallwatch.adapter import (
    Entry,
    Mark,
    Spec,
    State,
    call_of,
    current,
    distinct,
    fingerprint,
    guarded,
    keep_results,
)
from stallwatch_langgraph.callback import ours_among, without_ours

NAMESPACE = "langgraph_checkpoint_ns"
_RUNTIME, _CHECKPOINTER = "__pregel_runtime", "__pregel_checkpointer"

# Open nodes by namespace, for threads that were handed only a config.
open_nodes: dict[str, Step] = {}


def mark_in(call: Spec, metadata: Any, *callbacks: Any) -> Mark | None:
    if call.parent is None and metadata:
        call.parent = open_nodes.get(metadata.get(NAMESPACE))
    return ours_among(*callbacks)


def _ids(*configs: Any) -> dict[str, Any]:
    """What finds a conversation again, for `new_step`. An earlier config wins."""
    settings: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for config in reversed(configs):
        settings |= {**config, **(config.get("configurable") or {})}
        metadata |= config.get("metadata") or {}
    return {
        "ids": {key: settings.get(key) for key in ("thread_id", "run_id")},
        "metadata": metadata,
    }


class Graph(Entry):
    kind = "graph"
    winds_down = False  # LangGraph itself waits for its branches
    channels: tuple[Any, Any] | None = None  # the keys of its state, and their values

    def find_mark(self, graph: Any, /, input: Any, config: Any = None, **_: Any) -> Mark | None:
        self.configs = config or {}, graph.config or {}, var_child_runnable_config.get() or {}
        callbacks = [each.get("callbacks") for each in self.configs]
        return mark_in(self, self.configs[0].get("metadata"), *callbacks)

    def begin(self, graph: Any, /, input: Any, config: Any = None, **options: Any) -> Step:
        given, own, _ = self.configs
        name = given.get("run_name") or own.get("run_name") or graph.get_name()
        if name == "LangGraph" and self.parent is not None:
            name = self.parent.name
        step = self.new_step(name, State(input), **_ids(*self.configs))
        if step.parent is not None:  # the user's part of `configurable` is input like any other
            settings = (given.get("configurable") or {}).items()
            chosen = {k: v for k, v in settings if not k.startswith(("__", "checkpoint_"))}
            distinct(step, (chosen, options.get("context")))
        if ours_among(callbacks := given.get("callbacks")):  # any handler slows every node down
            self.args = graph, input, {**given, "callbacks": without_ours(callbacks)}
            self.kwargs = options
        return step

    def run_id(self, input: State) -> Any:
        given = self.configs[0]
        chosen = (given.get("metadata") or {}).get("stallwatch_run_id")
        return chosen or super().run_id(input.value) or given.get("run_id")

    def on_result(self, step: Step, result: Any) -> None:
        """Its nodes have shown all that has changed."""

    def on_end(self, step: Step) -> None:
        """A subgraph that shares its node's checkpointer is resumed if the node is retried."""
        inherited = (self.configs[2].get("configurable") or {}).get(_CHECKPOINTER)
        in_node = step.parent is not None and step.parent.kind == "node"
        if in_node and inherited and self.owner.checkpointer is None and not step.failed:
            keep_results(step, for_parent=True)


class Chain(Entry):
    """A runnable that is no graph is a run where it has the callback, and else no step at all."""

    kind = "chain"
    needs_mark, winds_down, merges = True, False, False

    def find_mark(self, chain: Any, /, input: Any, config: Any = None, *_: Any, **__: Any) -> Any:
        return mark_in(self, config.get("metadata"), config.get("callbacks")) if config else None

    def begin(self, chain: Any, /, input: Any, config: Any = None, *_: Any, **__: Any) -> Any:
        if self.parent is not None:
            return None
        return self.new_step(config.get("run_name") or chain.get_name(), input, **_ids(config))


class ChainStream(Chain):
    shape = "stream"  # `RunnableLambda.stream` is a plain function


def wrap_tick(original: Callable[..., bool]) -> Callable[..., bool]:
    def tick(loop: Any, *args: Any, **kwargs: Any) -> bool:
        if (step := current()) is None or (graph := call_of(step, Graph)) is None:
            return original(loop, *args, **kwargs)
        if graph.channels is None:
            with guarded("following a graph's state and its custom stream"):
                graph.channels = loop.stream_keys, loop.channels
                _follow_custom_stream(loop.config["configurable"])
                if step.parent is None:
                    step.run.queue_depth = partial(_queue_depth, weakref.ref(loop))
        more = original(loop, *args, **kwargs)
        if not more and loop.status == "done":
            with guarded("looking for joins that never fired"):
                _note_unfired_joins(step.run, loop)
        return more

    return tick


def _follow_custom_stream(settings: dict[str, Any]) -> None:
    """What a node streams is progress if it is new. "Still waiting" is only a sign of life."""
    runtime, last = settings[_RUNTIME], None

    def write(chunk: Any) -> Any:
        nonlocal last
        if (step := current()) is not None:
            before, last = last, fingerprint(chunk)
            step.heartbeat() if last is not None and last == before else step.streamed()
        return runtime.stream_writer(chunk)

    settings[_RUNTIME] = runtime.override(stream_writer=write)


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
