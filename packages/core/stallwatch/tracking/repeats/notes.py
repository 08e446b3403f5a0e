"""What a model is told about its own loop, under `on_stall="recover"`.

The note goes into a copy of the prompt, at the end of its last message. That adds no message, so
every provider's rules on their order still hold, and the program's own history stays as it was.
"""

from __future__ import annotations

from math import inf
from typing import Any

from stallwatch.model.names import plain
from stallwatch.tracking.repeats.loops import Kind, Loop, Shape
from stallwatch.tracking.repeats.scopes import Tracked

MAX_NOTES = 5  # loops of one run


def is_told_first(loop: Loop) -> bool:
    """Whether the model is yet to get a note on this loop, in place of a page."""
    run = loop.scope.run
    if not loop.has_model or loop.count > loop.due_at or run.repeats.notes >= MAX_NOTES:
        return False
    policies = run.host.settings.on_stall
    names = (name for member in list(loop.members) for name in member if name in policies.table)
    own = next(names, None)
    policy = policies.table[own] if own else policies.of(loop.scope, "livelock", by_kind=False)
    return policy is not None and bool(policy.tells_model)


def note_for(step: Tracked) -> str | None:
    """The note for a model call that is about to be made, if it is part of a loop."""
    if (whole := step.run.repeats) is None or not whole.loops:
        return None
    for each in step.lineage():
        if each.repeats is not None and (loop := each.repeats.loop) and loop.due_at < inf:
            if loop.told_at == inf and is_told_first(loop):
                loop.told_at = loop.count
                whole.notes += 1
                step.run.look_soon(-inf)
            if loop.told_at < inf:
                return _wording(loop)
        if each.kind == "tool":  # an agent inside a tool is not the one that loops
            break
    return None


def _wording(loop: Loop) -> str:
    if loop.shape is Shape.REPLIES or loop.reruns:
        return (
            f"[stallwatch] The last {loop.count} replies here have added nothing new. If the work"
            " is done, end the conversation as you were instructed to. If it is stuck, say why."
        )
    tools = ", ".join(dict.fromkeys(plain(name) for _, name in list(loop.members)[:5]))
    got = "the same error" if loop.kind in (Kind.FAILING, Kind.TRANSIENT) else "nothing new"
    return (
        f"[stallwatch] Your last {loop.count} tool calls ({tools}) have brought {got}. Repeating or"
        " rewording them will not help. Take another approach, or give your final answer and say"
        " what you could not do."
    )


def with_note(content: Any, note: str) -> Any:
    """A message's content, as text or as a list of blocks, with a note after it."""
    if isinstance(content, list):
        return [*content, {"type": "text", "text": note}]
    return f"{content}\n\n{note}" if content else note
