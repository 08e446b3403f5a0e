"""Libraries that come only with one of stallwatch's extras."""

from __future__ import annotations

import importlib
import importlib.util


def how_to_get(extra: str) -> str:
    """With a path, as a bare name could fetch some other package from the index."""
    return f'add the extra "{extra}" from your clone: pip install "/path/to/stallwatch[{extra}]"'


def require(module: str, extra: str) -> None:
    """Import a framework, or fail in one line if it isn't installed.

    Call it first: the import may attach the adapter, whose modules must not be half loaded then.
    """
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"{package} is not installed; {how_to_get(extra)}", name=package)
    importlib.import_module(module)
