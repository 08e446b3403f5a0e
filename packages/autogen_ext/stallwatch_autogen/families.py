"""Knows AutoGen's classes by name, which imports nothing: `install` runs in the middle of
AutoGen's own imports."""

from __future__ import annotations

from functools import partial

from stallwatch import adapter

as_step = partial(adapter.as_step, awaited=True)


def belongs_to(kind: type, family: str) -> bool:
    """Whether a class is, or derives from, AutoGen's class of this name."""
    return any(
        base.__name__ == family and base.__module__.startswith("autogen_") for base in kind.__mro__
    )
