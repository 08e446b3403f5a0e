"""AutoGen's private attributes that are read or set. Its wrapped methods are in `wrappers`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from stallwatch.adapter import Seams, warn_once

seams = Seams("autogen")

_RERUN = "running a team again after an abort"


def intervention_handlers(runtime: object) -> Any:
    return seams.read(runtime, "_intervention_handlers", "watching other intervention handlers")


def set_intervention_handlers(runtime: Any, handlers: list[Any]) -> None:
    runtime._intervention_handlers = handlers


def dispatcher(runtime: object) -> Any:
    """What takes messages off the runtime's queue, or None while it isn't started."""
    return seams.read(runtime, "_run_context", "explaining a runtime that isn't started")


def has_tasks(runtime: object) -> bool:
    """Whether a message is being delivered. True if that can't be told."""
    tasks = seams.read(runtime, "_background_tasks", "proving that a runtime is stuck")
    return tasks is None or bool(tasks)


def queued_in(queue: object) -> list[Any]:
    return list(seams.read(queue, "_queue", "noticing discarded messages") or ())


def reply_future(worker: object, request_id: str) -> Any:
    pending = seams.read(worker, "_pending_requests", "finding deadlocks between workers")
    return pending and pending.get(request_id)


def has_method(kind: type, name: str, feature: str) -> bool:
    """For a class that is still being defined, and so can't be looked up in its module."""
    place = f"{kind.__name__}.{name}"
    seams.found[place] = found = hasattr(kind, name)
    if not found:
        warn_once(f"this version of autogen has no {place}, so {feature} won't work")
    return found


def runtime_of(team: object) -> Any:
    return seams.read(team, "_runtime", "following a team's own messages")


def has_output(team: object) -> bool:
    """Whether the team has something to hand to its caller. True if that can't be told."""
    queue = seams.read(team, "_output_message_queue", "proving that a team is stuck")
    return queue is None or not queue.empty()


def function_of(tool: object) -> Any:
    return seams.read(tool, "_func", "heartbeats from sync tools")


def set_function(tool: Any, function: object) -> None:
    tool._func = function


def model_name(client: object) -> str:
    """Only some clients say which model they call."""
    arguments = getattr(client, "_create_args", None)
    name = arguments.get("model") if isinstance(arguments, dict) else None
    return name if isinstance(name, str) else type(client).__name__


async def end_run(manager: Any, *, graph: bool) -> None:
    """Do what a team's manager does when a run ends in the ordinary way."""
    if speakers := seams.read(manager, "_active_speakers", _RERUN):
        speakers.clear()  # or the next run would wait for their replies
    if seams.read(manager, "_current_turn", _RERUN):
        manager._current_turn = 0
    if graph and (restart := seams.read(manager, "_reset_execution_state", _RERUN)):
        restart()
    if condition := seams.read(manager, "_termination_condition", _RERUN):
        await condition.reset()


def unfired_joins(
    manager: object, spoke: Collection[str]
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Once a GraphFlow has nothing left to run: each join, what it got, and what it lacks."""
    ready, remaining, edges = (
        seams.read(manager, name, "finding dead ends")
        for name in ("_ready", "_remaining", "_edges")
    )
    if ready is None or ready or not remaining or not edges:
        return
    joins: dict[tuple[str, str], list[tuple[str, Any]]] = {}
    for source, outgoing in edges.items():
        for edge in outgoing:
            if edge.target not in spoke:
                joins.setdefault((edge.target, edge.activation_group), []).append((source, edge))
    for (join, group), inputs in joins.items():
        if 0 < (lacking := remaining.get(join, Counter())[group]) < len(inputs):
            # The manager only counts. An input that ran may still have failed its condition.
            inputs.sort(key=lambda each: (each[0] in spoke, not _is_conditional(each[1])))
            names = [source for source, _ in inputs]
            yield join, sorted(names[lacking:]), sorted(names[:lacking])


def _is_conditional(edge: Any) -> bool:
    return edge.condition is not None or edge.condition_function is not None
