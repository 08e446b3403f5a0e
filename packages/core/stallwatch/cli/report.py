"""`stallwatch report`: an incident log as text or as a page."""

from __future__ import annotations

import io
from pathlib import Path

import click

from stallwatch.report import terminal
from stallwatch.report.log import Log


@click.command("report", short_help="Print an incident log, or make an HTML page of it.")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.File("rb"))
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one self-contained page, with wait graphs, timelines and stacks.",
)
@click.option("--run", metavar="RUN", help="Only the incidents of runs with this name or id.")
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
    log, names = Log(), [str(getattr(file, "name", "-")) for file in logs]
    if html and html.resolve() in [Path(name).resolve() for name in names]:
        raise click.UsageError(f"--html {html} would overwrite the log")
    for name, file in zip(names, logs, strict=True):
        log.read(Path(name).name, io.BufferedReader(file))
    if log.skipped and not log.entries:
        raise click.ClickException(f"found no incident that can be read; {log.problems[0]}")
    problems = [f"Skipped {problem}" for problem in log.problems]
    if more := log.skipped - len(problems):
        problems.append(f"Skipped {more} more lines")
    entries = [
        entry
        for entry in sorted(log.entries.values(), key=lambda entry: entry.opened_at)
        if (run is None or run.strip() in (entry.first.run, entry.first.run_id))
        and entry.first.id.startswith((id_ or "").strip().lower())
        and not (unresolved and entry.last.status == "resolved")
    ]
    if html is None:
        click.echo("\n".join(terminal.render(entries, stacks=stacks)))
    else:
        from stallwatch.report import page

        title = ", ".join(Path(name).name for name in names)
        try:
            html.write_text(page.render(entries, title, problems), "utf-8", errors="replace")
        except OSError as error:
            raise click.ClickException(f"can't write {html}: {error.strerror}") from None
        click.echo(f"Wrote {html}: {terminal.totals(entries)}")
    if log.entries and not entries:
        problems.append(f"The filters leave out all {len(log.entries)} incidents.")
    for problem in problems:
        click.echo(problem, err=True)
