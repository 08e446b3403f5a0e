"""Work that is put off until its result is first needed."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without its lock, which on 3.11 a fork can leave held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, owner: object, kind: object = None) -> T:
        value = vars(owner)[self._compute.__name__] = self._compute(owner)
        return value


class Pattern:
    """A regular expression that is compiled at its first use, to keep the import quick."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        method = vars(self)[name] = getattr(re.compile(self._source), name)
        return method
