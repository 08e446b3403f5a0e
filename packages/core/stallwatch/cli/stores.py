"""What the commands that read a store share."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal

import click

from stallwatch.model.durations import seconds, spoken
from stallwatch.model.errors import SettingError
from stallwatch.model.names import plain
from stallwatch.model.settings import unquoted, variable
from stallwatch.monitor import requests
from stallwatch.store.base import KEEP_MAIL, Store, StoreError
from stallwatch.store.cache import Process, StoreCache
from stallwatch.store.records import Reply
from stallwatch.store.urls import open_store
from stallwatch.tracking.tree import label

MAX_NAMED = 5

store_option = click.option(
    "--store",
    metavar="URL",
    envvar=variable("store"),
    default="local",
    callback=lambda _context, _option, url: unquoted(url) or "local",
    help=f"local (the default), sqlite:///path or redis://host. [{variable('store')}]",
)
timeout_option = click.option(
    "--timeout",
    metavar="TIME",
    type=seconds,
    default="10s",
    help="How long to wait for the run's processes. Default: 10s.",
)


@contextmanager
def opened(url: str) -> Iterator[Store]:
    try:
        with closing(open_store(url)) as store:
            yield store
    except SettingError as error:
        raise click.UsageError(str(error)) from None
    except StoreError as error:
        raise click.ClickException(str(error)) from None


def answers(
    url: str, action: Literal["dump", "cancel"], run: str, timeout: float
) -> Iterator[tuple[Process, Reply]]:
    """The replies of the processes that did as asked. After them, an error for any that didn't."""
    deadline = time.monotonic() + timeout
    with opened(url) as store:
        cached = StoreCache(store)
        try:
            run_id, processes = requests.find(cached, run)
        except requests.NoSuchRun as error:
            raise click.ClickException(str(error)) from None
        got = requests.ask(cached, action, run_id, processes, timeout)
        found = [(process, reply) for process, reply in got if reply and reply.found]
        told = [process for process, _ in found if action == "cancel"]
        going = requests.outlasting(cached, run_id, told, deadline)
    yield from ((process, reply) for process, reply in found if process not in going)
    problems = [_silence(process, run_id) for process, reply in got if reply is None]
    if problems and action == "cancel":
        problems.append(f"The request stands for {KEEP_MAIL}s, in case it comes back.")
    problems += [_still_running(process, run_id) for process in going]
    if problems:
        raise click.ClickException("\n".join(problems))
    if not found:
        raise click.ClickException(f'the run "{plain(run)}" has just ended')


def _open_steps(process: Process, run_id: str) -> str:
    records = [record for record in process.runs.values() if record.id == run_id]
    steps = [label(s.name, s.agent) for record in records for s in record.steps[1:]]
    return ", ".join(steps[-MAX_NAMED:])


def _silence(process: Process, run_id: str) -> str:
    doing = f" It last had {steps} open." if (steps := _open_steps(process, run_id)) else ""
    why = f"has not reported for {spoken(process.age)}" if process.lapsed else "did not answer"
    return f"{process.card.title} {why}: it was killed, or is frozen whole.{doing}"


def _still_running(process: Process, run_id: str) -> str:
    doing = f", with {steps} open" if (steps := _open_steps(process, run_id)) else ""
    ours = (each for each in process.incidents.values() if each.run_id == run_id)
    why = "".join(f" {plain(each.outcome, 300)}" for each in ours if each.kind == "cancelled")
    return (
        f"The run was told to stop, but is still running in {process.card.title}{doing}."
        f"{why.rstrip()} `stallwatch dump {plain(run_id)}` shows where."
    )
