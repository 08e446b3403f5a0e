"""The adapter for classic AutoGen, which is imported as `autogen`: pyautogen 0.2 and AG2 0.x.

`seams` is the table. It imports nothing of AutoGen's, since several distributions provide it.
"""

from stallwatch_autogen.classic.base import is_a
from stallwatch_autogen.classic.seams import seams as adapter

__all__ = ["adapter", "refusal"]


def refusal(target: object) -> str | None:
    """Why an object of classic AutoGen's can't be watched, if it can't."""
    if is_a(target, "ConversableAgent") or is_a(target, "GroupChat"):
        return None
    return "it is no ConversableAgent or GroupChat; watch one of the agents that take part"
