"""`stallwatch run`: checks the settings, hands them down as variables, and becomes the program."""

from __future__ import annotations

import os
import sys

from stallwatch.launcher import auto, command
from stallwatch.launcher.record import VARIABLE, Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TRY_CHANNELS = """
import sys
from stallwatch.model.errors import SettingError
from stallwatch.model.settings import Settings
from stallwatch.watchdog import built_in
try:
    list(built_in(Settings.load(), None))
except SettingError as error:
    sys.stdout.buffer.write(f"{chr(0)}{error}{chr(0)}".encode(errors="replace"))
"""


class Refused(Exception):
    """The command line or a setting is wrong. Nothing has been started."""


def read(words: list[str]) -> dict[str, Any] | None:
    """The arguments for `prepare`, or None if these words call for help or an error message.

    click reads the same words, but importing it takes three times as long as starting Python.
    """
    words, settings = list(words), dict[str, "Any"]()
    switches = {"-m": False, "--no-store": False}
    while words and words[0].startswith("-"):
        if (word := words.pop(0)) == "--":
            break
        if word in switches:
            switches[word] = True
        elif not _read_setting(word, words, settings):
            return None
    if not words:
        return None
    module, no_store = switches.values()
    return {"words": words, "module": module, "no_store": no_store, "settings": settings}


def _read_setting(word: str, rest: list[str], settings: dict[str, Any]) -> bool:
    from stallwatch.model.settings import PARSERS, Settings

    flag, equals, value = word.partition("=")
    for name in PARSERS:
        spelt, default = name.replace("_", "-"), getattr(Settings, name, None)
        if isinstance(default, bool):
            if word in (f"--{spelt}", f"--no-{spelt}"):
                settings[name] = word == f"--{spelt}"
                return True
        elif flag == f"--{spelt}" and (equals or rest):
            value = value if equals else rest.pop(0)
            repeats = isinstance(default, tuple)
            settings[name] = (*settings.get(name, ()), value) if repeats else value
            return True
    return False


def prepare(
    words: list[str], *, module: bool, no_store: bool, settings: dict[str, Any]
) -> Callable[[], None]:
    """Check everything, and return the function that runs the program."""
    program, path = words[0], None
    if not module and not command.is_python(program) and not (path := command.find(program)):
        cause = "permission denied" if os.path.isfile(program) else "no such file or command"
        if os.path.isdir(program):
            cause = "the folder has no __main__.py"
        raise Refused(f"can't open {program!r}: {cause}")
    if no_store and "store" in settings:
        raise Refused("--store and --no-store exclude each other")
    variables = {"STALLWATCH_STORE": "none"} if no_store else {}
    named = {name for name in os.environ if name.upper().startswith(("STALLWATCH_", "NOTIFLY_"))}
    if settings or named - {auto.VARIABLE, VARIABLE}:
        variables = _checked({**settings, "store": "none"} if no_store else settings)

    def run() -> None:
        # As variables they also reach a watchdog that the program makes, and its child processes.
        os.environ.update({**variables, auto.VARIABLE: "1"})
        record = Record.begin()
        if path:
            command.become(path, words, record)
        else:
            from stallwatch.cpython.script import launch

            auto.start(record)
            if "STALLWATCH_PING_WHEN_IDLE" in os.environ:
                auto.watch_now()  # it is idle before it imports a framework, too
            launch(program, words[1:], module=module)

    return run


def _checked(flags: dict[str, Any]) -> dict[str, str]:
    import dataclasses
    import json

    from stallwatch.model.errors import SettingError
    from stallwatch.model.settings import Settings, variable

    try:
        loaded = Settings.load(**flags)  # so that an error names the flag rather than its variable
    except SettingError as error:
        raise Refused(error) from None
    flags = dict(flags)
    if loaded.incident_log:  # the program may change directory
        flags["incident_log"] = str(loaded.incident_log)
    if loaded.store:
        from stallwatch.store.urls import anchored

        flags["store"] = anchored(loaded.store)
    variables = {
        variable(name): value if isinstance(value, str) else json.dumps(value)
        for name, value in flags.items()
    }
    addresses = (field.name for field in dataclasses.fields(loaded) if not field.repr)
    if any(getattr(loaded, name) for name in addresses):
        _try_channels(variables)
    return variables


def _try_channels(variables: dict[str, str]) -> None:
    """In another process, since the library that checks an address may load `ssl`."""
    import subprocess

    tried = subprocess.run(
        [sys.executable, "-P", "-c", _TRY_CHANNELS],
        env={**os.environ, **variables, auto.VARIABLE: ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    for error in tried.stdout.split(b"\0")[1:2]:  # a `sitecustomize` may have printed, too
        raise Refused(error.decode(errors="replace"))
