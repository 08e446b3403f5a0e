"""Libraries that come only with one of stallwatch's extras."""

from __future__ import annotations

import importlib
import importlib.util


def require(module: str, extra: str) -> None:
    """Import a framework, or fail in one line if it isn't installed.

    Call it first: the import may attach the adapter, whose modules must not be half loaded then.
    """
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        advice = f'install stallwatch with the extra "{extra}": pip install "stallwatch[{extra}]"'
        raise ModuleNotFoundError(f"{package} is not installed; {advice}", name=package)
    importlib.import_module(module)
