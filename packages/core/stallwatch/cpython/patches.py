"""Process-wide changes that are in force only while a watchdog needs them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from stallwatch.model.guard import guarded

_patches: list[Patch] = []


class Patch:
    """A change, given as a context manager. The first `hold` makes it, and the last `release`
    takes it back."""

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change = change
        self._holders: weakref.WeakSet[object] = weakref.WeakSet()
        self._made: dict[str, ExitStack] = {}
        _patches.append(self)

    def hold(self, holder: object) -> None:
        self._holders.add(holder)
        undo = ExitStack()
        if self._made.setdefault("undo", undo) is undo:  # true for one thread only, with no lock
            with guarded("changing the process"):
                undo.enter_context(self._change())

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders and (undo := self._made.pop("undo", None)):
            with guarded("undoing a change to the process"):
                undo.close()


def release_all(holder: object) -> None:
    for patch in reversed(_patches):
        patch.release(holder)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute. If someone has wrapped ours since, it stays, or theirs would go too."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    yield
    if getattr(owner, name) is value:
        setattr(owner, name, original)
