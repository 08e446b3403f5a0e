"""Runs a script or a module in this process, the way that `python` would."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType, TracebackType

# What the interpreter itself calls for `-m`. Unlike the public functions it leaves `__main__` in
# place afterwards, where threads, pickle and exit hooks still need it.
_run_module = runpy._run_module_as_main  # type: ignore[attr-defined]


def launch(target: str, arguments: list[str], *, module: bool) -> None:
    main = _new_main()
    sys.argv[:] = ["-m" if module else target, *arguments]
    path = os.path.join(os.getcwd(), target)
    try:
        if module:
            _search_first(os.getcwd())
            _run_module(target)
        elif _holds_modules(path):
            sys.path[: not sys.flags.safe_path] = [path]
            _run_module("__main__", alter_argv=False)
        else:
            _search_first(os.path.dirname(os.path.realpath(path)))
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        # The interpreter reports it and picks the exit status, which for Ctrl-C is a signal.
        _report_from(error.__traceback__ and error.__traceback__.tb_next)
        raise


def _holds_modules(path: str) -> bool:
    """Whether it is a folder or a zip file."""
    if path.endswith(".py") and os.path.isfile(path):
        return False  # without pkgutil, which is slow to import
    import pkgutil

    return pkgutil.get_importer(path) is not None


def _new_main() -> ModuleType:
    # The launcher's frames stay on the stack. By this name no diagnosis takes them for the user's.
    sys.modules["__main__"].__name__ = "stallwatch.__main__"
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _report_from(first: TracebackType | None) -> None:
    """Leave the launcher's frames out of the traceback that is about to be shown."""
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = theirs
        theirs(kind, error.with_traceback(first), first)

    sys.excepthook = hook
