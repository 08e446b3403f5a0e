"""The places in a framework that an adapter relies on, and how they are wrapped."""

from __future__ import annotations

import dis
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from stallwatch.model.guard import guarded, warn_once

Wrapper = Callable[[Any], Any]  # makes a replacement of the function that it is given

_WRAPPED = "_stallwatch_wrapped"


def find(place: str) -> Any:
    """The object at "module:Class.attribute", or None."""
    module, _, path = place.partition(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


class Seams:
    """The places in a framework that an adapter relies on. One that is gone is said once, and
    only its feature is lost. `stallwatch check` shows `found`."""

    def __init__(self, framework: str) -> None:
        self.framework = framework
        self.found: dict[str, bool] = {}
        self.quiet = False  # the user has been told that this version isn't supported

    def get(self, place: str, feature: str) -> Any:
        """The object at "module:Class.attribute", or None."""
        if (value := find(place)) is None:
            self._gone(place, feature)
        else:
            self.found[place] = True
        return value

    def read(self, owner: object, name: str, feature: str) -> Any:
        """A private attribute of an instance, or None."""
        try:
            return getattr(owner, name)
        except AttributeError:
            self._gone(f"{type(owner).__name__}.{name}", feature)
            return None

    def verify(self, place: str, feature: str) -> None:
        """Look for a place that may be an attribute of a class's instances, without making one."""
        owner, _, name = place.rpartition(".")
        kind = find(owner) if ":" in owner else None
        if isinstance(kind, type) and any(_declares(base, name) for base in kind.__mro__):
            self.found[place] = True
        else:
            self.get(place, feature)

    def wrap(self, place: str, feature: str, wrapper: Wrapper) -> bool:
        """Replace a function or method with `wrapper(original)`, once in a process."""
        if place not in self.found and self.get(place, feature) is not None:
            self.replace(place, wrapper)
        return self.found.get(place, False)

    def replace(self, place: str, wrapper: Wrapper) -> None:
        """The replacement is a plain function, and none of wrapt's proxies: a method bound from
        one can't be pickled or copied, and costs more to call."""

        def wrapped(original: Any) -> Any:
            if isinstance(original, staticmethod | classmethod):
                return type(original)(wrapped(original.__func__))
            return functools.wraps(original)(wrapper(original))

        module, _, path = place.partition(":")
        owner, name, original = wrapt.resolve_path(module, path)
        wrapt.apply_patch(owner, name, wrapped(original))

    def _gone(self, place: str, feature: str) -> None:
        self.found[place] = False
        if not self.quiet:
            warn_once(f"this version of {self.framework} has no {place}, so {feature} won't work")


def _declares(kind: type, name: str) -> bool:
    """Whether a class has a field of this name, or a method that assigns to one."""
    members = vars(kind)
    if name in members or name in members.get("__private_attributes__", ()):
        return True
    if name in members.get("__pydantic_fields__", ()) or name in _annotations(kind):
        return True
    methods = (inspect.unwrap(each) for each in members.values() if inspect.isfunction(each))
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for method in methods
        if name in method.__code__.co_names
        for step in dis.get_instructions(method)
    )


def _annotations(kind: type) -> Mapping[str, object]:
    try:
        return inspect.get_annotations(kind)
    except NameError:  # from 3.14 on they are evaluated here
        return {}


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
