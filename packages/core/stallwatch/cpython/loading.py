"""Calls a function once a module has been loaded, without loading it."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import wrapt


def after_import(name: str, then: Callable[[], object]) -> None:
    """Call `then` now if the module is loaded, and else as soon as it is."""
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if not getattr(spec, "_initializing", False):
        wrapt.register_post_import_hook(lambda _: then(), name)
        return

    # An import hook is too late for a module that is half loaded, and wrapt would call it at
    # once. The only sign of such a module's end is that importlib clears this flag.
    class Followed(type(spec)):  # type: ignore[misc]
        def __setattr__(self, key: str, value: object) -> None:
            super().__setattr__(key, value)
            if key == "_initializing" and not value:
                finish()

    def finish() -> None:
        if waiting and waiting.pop():
            spec.__class__ = plain
            wrapt.register_post_import_hook(lambda _: then(), name)  # the import may have failed

    plain, waiting = type(spec), [True]
    spec.__class__ = Followed
    if not spec._initializing:  # another thread has finished it meanwhile
        finish()


def is_installed(name: str) -> bool:
    """Whether a module could be imported. Unlike `find_spec`, it loads no package above it."""
    if name in sys.modules:
        return True
    return _folders(name) is not None


def _folders(name: str) -> list[str] | None:
    """Where a module's submodules lie, or None if there is no such module."""
    if (module := sys.modules.get(name)) is not None:
        return list(getattr(module, "__path__", ()))
    package = name.rpartition(".")[0]
    if package:
        finders = filter(None, map(pkgutil.get_importer, _folders(package) or ()))
        specs = [finder.find_spec(name) for finder in finders]
    else:
        specs = [find_spec(name)]
    if not (found := [spec for spec in specs if spec is not None]):
        return None
    return [folder for spec in found for folder in spec.submodule_search_locations or ()]
