"""`stallwatch report`: an incident log as text or as a page."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from stallwatch.model.ids import matches
from stallwatch.model.incident import Incident
from stallwatch.report import terminal
from stallwatch.report.log import Entry, Log, Shown, totals


@click.command("report", short_help="Print an incident log, or make an HTML page of it.")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.File("rb"))
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one self-contained page, with wait graphs, timelines and stacks.",
)
@click.option(
    "--run",
    metavar="RUN",
    help="Only the incidents of runs with this name or id, such as a thread_id.",
)
@click.option("--id", "id_", metavar="ID", help="Only the incident whose id starts like this.")
@click.option("--unresolved", is_flag=True, help="Only incidents that have not resolved.")
@click.option("--stacks", is_flag=True, help="Print stacks too. Your own frames are marked with >.")
def command(
    logs: tuple[io.BufferedReader, ...],
    html: Path | None,
    run: str | None,
    id_: str | None,
    unresolved: bool,
    stacks: bool,
) -> None:
    """Show the incidents in each LOG, a file that the incident_log setting wrote (- is stdin).

    \b
      stallwatch report incidents.jsonl
      stallwatch report incidents.jsonl --run order-17 --html report.html
    """
    names = [str(getattr(file, "name", "-")) for file in logs]
    if html and html.resolve() in [Path(name).resolve() for name in names]:
        raise click.UsageError(f"--html {html} would overwrite the log")
    start = (id_ or "").strip().lower()

    def wanted(incident: Incident) -> bool:
        in_run = run is None or run.strip() in (incident.run, incident.run_id)
        in_run = in_run or matches(run or "", incident.ids)
        return in_run and incident.id.startswith(start)

    def read(show: Callable[[Incident], Shown]) -> tuple[list[Entry[Shown]], list[str]]:
        log = Log(show, wanted)
        for name, file in zip(names, logs, strict=True):
            lines: io.BufferedReader = io.BufferedReader(file)
            with lines:
                log.read(Path(name).name, lines)
        return _selected(log, unresolved)

    if html is None:
        texts, problems = read(partial(terminal.show, stacks=stacks))
        for part in terminal.render(texts):
            click.echo(part)
    else:
        from stallwatch.report.page import Page

        page, title = Page(), ", ".join(Path(name).name for name in names)
        views, problems = read(page.show)
        try:
            with html.open("w", encoding="utf-8", errors="replace") as file:
                file.writelines(page.render(views, title, problems))
        except OSError as error:
            raise click.ClickException(f"can't write {html}: {error.strerror}") from None
        click.echo(f"Wrote {html}: {totals(views)}")
    for problem in problems:
        click.echo(problem, err=True)


def _selected(log: Log[Shown], unresolved: bool) -> tuple[list[Entry[Shown]], list[str]]:
    """The entries to show, oldest first, and what to say of the rest."""
    count = len(log.entries) + len(log.unwanted)
    if log.skipped and not count:
        raise click.ClickException(f"found no incident that can be read; {log.problems[0]}")
    problems = [f"Skipped {problem}" for problem in log.problems]
    if more := log.skipped - len(problems):
        problems.append(f"Skipped {more} more lines")
    entries = [e for e in log.entries.values() if not (unresolved and e.status == "resolved")]
    if count and not entries:
        problems.append(f"The filters leave out all {count} incidents.")
    return sorted(entries, key=lambda entry: entry.opened_at), problems
