"""The places in a framework that an adapter relies on, and how they are wrapped."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from stallwatch.model.guard import guarded, warn_once

Wrapper = Callable[[Any], Any]  # makes a replacement of the function that it is given

_WRAPPED = "_stallwatch_wrapped"


class Seams:
    """The places in a framework that an adapter relies on. One that is gone is said once, and
    only its feature is lost. `stallwatch check` shows `found`."""

    def __init__(self, framework: str) -> None:
        self.framework = framework
        self.found: dict[str, bool] = {}

    def get(self, place: str, feature: str) -> Any:
        """The object at "module:Class.attribute", or None."""
        module, _, path = place.partition(":")
        try:
            value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            self._gone(place, feature)
            return None
        self.found[place] = True
        return value

    def read(self, owner: object, name: str, feature: str) -> Any:
        """A private attribute of an instance, or None."""
        try:
            return getattr(owner, name)
        except AttributeError:
            self._gone(f"{type(owner).__name__}.{name}", feature)
            return None

    def wrap(self, place: str, feature: str, wrapper: Wrapper) -> bool:
        """Replace a function or method with `wrapper(original)`, once in a process."""
        if place in self.found:
            return self.found[place]
        if (original := self.get(place, feature)) is None:
            return False
        module, _, path = place.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        setattr(owner, name, functools.wraps(original)(wrapper(original)))
        return True

    def wrap_all(
        self, features: Mapping[str, Mapping[str, Wrapper]], *, only_loaded: bool = False
    ) -> None:
        """Wrap each feature's places; with `only_loaded`, those whose module is imported."""
        for feature, wrappers in features.items():
            for place, wrapper in wrappers.items():
                if not only_loaded or place.partition(":")[0] in sys.modules:
                    self.wrap(place, feature, wrapper)

    def _gone(self, place: str, feature: str) -> None:
        self.found[place] = False
        warn_once(f"this version of {self.framework} has no {place}, so {feature} won't work")


def wrap_methods(kind: type, wrappers: Mapping[str, Wrapper]) -> None:
    """Wrap what a class defines or inherits, unless that is wrapped already."""
    for name, wrapper in wrappers.items():
        method = inspect.getattr_static(kind, name, None)
        if not inspect.isfunction(method) or getattr(method, "__isabstractmethod__", False):
            continue
        # `functools.wraps` copies attributes, so the flag holds the function that it is true of.
        if getattr(method, _WRAPPED, None) is not method:
            wrapped = functools.wraps(method)(wrapper(method))
            setattr(wrapped, _WRAPPED, wrapped)
            setattr(kind, name, wrapped)


def for_each_subclass(root: Any, visit: Callable[[type], None]) -> None:
    """Visit a class's subclasses now, bases first, and each later one as it is defined."""
    own = vars(root).get("__init_subclass__")

    def on_subclass(kind: Any, /, **options: Any) -> None:
        following = own.__get__(None, kind) if own else super(root, kind).__init_subclass__
        following(**options)
        with guarded("wrapping a class"):
            visit(kind)

    root.__init_subclass__ = classmethod(on_subclass)
    found = list(root.__subclasses__())
    for kind in found:
        found += kind.__subclasses__()
    for kind in sorted(set(found), key=lambda kind: len(kind.__mro__)):
        with guarded("wrapping a class"):
            visit(kind)
