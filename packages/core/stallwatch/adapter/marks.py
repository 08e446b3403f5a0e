"""Which calls are watched, by which watchdog, and as part of which run."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar
from uuid import UUID

from stallwatch.engine.default import default
from stallwatch.model.guard import guarded
from stallwatch.tracking.steps import Step, current
from stallwatch.watchdog import Watchdog, default_watchdog

T = TypeVar("T")
RunId = str | int | UUID | Callable[[Any], object]

# A pickled mark holds a key to its watchdog, and none of the settings, which include secrets.
_pickled: weakref.WeakKeyDictionary[Watchdog, bytes] = weakref.WeakKeyDictionary()


def chosen(watchdog: object) -> Watchdog:
    """The watchdog that the user gave an adapter, or else the default one."""
    if watchdog is None:
        return default_watchdog()
    if not isinstance(watchdog, Watchdog):
        raise TypeError(f"expected a stallwatch.Watchdog, got {type(watchdog).__name__}")
    return watchdog


class _Attaches(Protocol):
    def attach(self) -> None: ...


class Mark:
    """What the user's one line says: the watchdog, and the runs' id or a function that makes it.

    Unpickled in another process, it has that process's default watchdog.
    """

    adapter: ClassVar[_Attaches | None] = None  # a subclass's, which making a mark attaches

    def __init__(self, watchdog: Watchdog | None = None, run_id: RunId | None = None) -> None:
        if not (run_id is None or isinstance(run_id, str | int | UUID) or callable(run_id)):
            raise TypeError(f"run_id: expected text or a function, got {type(run_id).__name__}")
        self.watchdog, self.run_id = chosen(watchdog), run_id
        if self.adapter is not None:
            self.adapter.attach()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # frameworks copy the objects that carry it

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "watchdog": _pickled.setdefault(self.watchdog, os.urandom(8))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        known = (each for each, key in list(_pickled.items()) if key == state["watchdog"])
        Mark.__init__(self, next(known, None), self.run_id)

    def id_for(self, subject: object) -> Any:
        if not callable(self.run_id):
            return self.run_id
        with guarded("calling the run_id function"):
            return self.run_id(subject)
        return None

    def joins(self, parent: Step) -> bool:
        return joins(parent, self.watchdog)


class Tags(Generic[T]):
    """A value for each object while it lives. Kept outside it, so that no checkpoint holds it."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def set(self, owner: object, value: T) -> None:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
        self._values[id(owner)] = value


class Marks(Tags[Mark]):
    """The objects that the user has asked one adapter to watch."""

    everything = False

    def or_default(self, mark: Mark | None) -> Mark | None:
        return Mark() if mark is None and self.everything else mark


def joins(parent: Step, watchdog: Watchdog | None) -> bool:
    """Whether a call that asks for this watchdog is part of the run that it is made in."""
    return watchdog is None or watchdog.engine is parent.run.host or watchdog is default.watchdog


def scope(
    name: str,
    kind: str,
    watchdog: Watchdog | None,
    input: object = None,
    *,
    id: str | None = None,
    parent: Step | None = None,
) -> Step | None:
    """The step, not yet open, for one call of a graph, crew, flow or team.

    Inside a watched run it is a step of that run. Otherwise it is a new run if the call was given
    a `watchdog`, and None if it wasn't. A watchdog of its own gets a run of its own.
    """
    parent = parent or current()
    if parent is not None and joins(parent, watchdog):
        return Step(name, parent, kind, None, input)
    if watchdog is None:
        return None
    run = watchdog.run(name, id=id)
    run.input = input
    return run
