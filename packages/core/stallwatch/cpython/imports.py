"""Calls a function once the program has imported a module.

wrapt has such a hook, but importing wrapt loads `threading`, `inspect` and more. This one is in
every process under `STALLWATCH_AUTO`, before the program's first line, so it imports nothing.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Callbacks = Mapping[str, Callable[[str], None]]


class AfterImport:
    """A finder for `sys.meta_path`, which leaves the finding to those that follow it.

    `callbacks()` gives a function for each module of interest. It is asked at the first import from
    outside the standard library, when `sys.path` is complete, and again if that has changed.
    """

    def __init__(self, callbacks: Callable[[], Callbacks]) -> None:
        self._make_callbacks = callbacks
        self._callbacks: Callbacks = {}
        self._path: list[str] | None = None
        self._loading: list[str] = []
        self._loaded: list[str] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        if self._path != sys.path:
            searched = list(sys.path)
            self._callbacks, self._path = {**self._callbacks, **self._make_callbacks()}, searched
        if name not in self._callbacks:
            return None
        finders: list[Any] = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            find = getattr(finder, "find_spec", None)
            spec: ModuleSpec | None = find(name, path, target) if find else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None

    def execute(self, name: str, loader: Any, module: ModuleType) -> None:
        """If one module of interest imports another, both callbacks wait until both are whole."""
        self._loading.append(name)
        try:
            loader.exec_module(module)
            self._loaded.append(name)
        finally:
            self._loading.remove(name)
            if not self._loading:
                loaded, self._loaded = self._loaded, []
                for each in loaded:
                    self._callbacks[each](each)


class _Loader:
    """Stands in for a module's loader until the module is run, which then sees its own."""

    def __init__(self, spec: ModuleSpec, finder: AfterImport) -> None:
        self._spec, self._loader, self._finder = spec, spec.loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._finder.execute(self._spec.name, self._loader, module)
