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

_TRY_ADDRESSES = """
import os
from stallwatch.launcher.run import try_addresses
os.write(1, f"{chr(0)}{try_addresses()}{chr(0)}".encode(errors="replace"))
os._exit(0)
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
    import json

    from stallwatch.model.errors import SettingError
    from stallwatch.model.settings import Settings, variable

    try:
        loaded = Settings.load(**flags)  # so that an error names the flag rather than its variable
        on_a_server = False
        if loaded.store:
            from stallwatch.store import urls

            if not (on_a_server := urls.is_redis(loaded.store)):
                urls.file_of(loaded.store)
    except SettingError as error:
        raise Refused(error) from None
    flags = dict(flags)
    if loaded.incident_log:  # the program may change directory
        flags["incident_log"] = str(loaded.incident_log)
    if loaded.store:
        flags["store"] = urls.anchored(loaded.store)
    variables = {
        variable(name): value if isinstance(value, str) else json.dumps(value)
        for name, value in flags.items()
    }
    if (on_a_server or any(loaded.notify)) and (problem := _in_another_process(variables)):
        raise Refused(problem)
    return variables


def try_addresses() -> str:
    """What is wrong with the addresses in this process's variables, if anything."""
    from stallwatch.alerts.channels import push_channels
    from stallwatch.model.errors import SettingError
    from stallwatch.model.settings import Settings
    from stallwatch.store.urls import open_store

    try:
        push_channels(settings := Settings.load())
        if settings.store:
            open_store(settings.store)
    except SettingError as error:
        return str(error)
    return ""


def _in_another_process(variables: dict[str, str]) -> str:
    """The library that checks an address may load `ssl`, which gevent has yet to patch."""
    import subprocess

    tried = subprocess.run(
        [sys.executable, "-P", "-c", _TRY_ADDRESSES],
        env={**os.environ, **variables, auto.VARIABLE: ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    said = tried.stdout.split(b"\0")[1:2]  # a `sitecustomize` may have printed, too
    return b"".join(said).decode(errors="replace")
