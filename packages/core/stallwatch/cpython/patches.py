"""Process-wide changes that are in force only while a watchdog needs them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from stallwatch.cpython.loading import after_import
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


class LibraryPatch(Patch):
    """A change to a module, which waits until the program has imported that module itself."""

    def __init__(self, name: str, change: Callable[[Any], AbstractContextManager[object]]) -> None:
        super().__init__(lambda: change(sys.modules[name]))
        self._name, self._awaited, self._loaded = name, False, False

    def hold(self, holder: object) -> None:
        self._holders.add(holder)
        if self._loaded:
            super().hold(holder)
        elif not self._awaited:
            self._awaited = True
            after_import(self._name, self._imported)

    def _imported(self) -> None:
        self._loaded = True
        for holder in list(self._holders)[:1]:
            super().hold(holder)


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
