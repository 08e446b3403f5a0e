"""Draws an overview. Every name goes in as text, never as markup."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from stallwatch.model.durations import spoken
from stallwatch.model.ids import listed
from stallwatch.model.names import plain
from stallwatch.monitor.overview import Data

STEPS_ON_SCREEN = 4  # of one run
INCIDENTS_ON_SCREEN = 5
WIDE = 110  # columns, from which a run's ids and a step's process are shown

_CALM = {"running": "green", "waiting": "cyan", "paused": "blue"}


def draw(view: Data, width: int, height: int | None = None, trouble: str = "") -> RenderableType:
    """With a `height`, what doesn't fit is counted instead. Without one, nothing is cut."""
    fit = height is not None
    top = [_line(_headline(view), "bold", fit)]
    top += [_line(f"{trouble}; this is what it last held", "bold red", fit)] if trouble else []
    incidents = view["incidents"][-INCIDENTS_ON_SCREEN:] if fit else view["incidents"]
    top += [_line(f"! {each['summary']}", "red", fit) for each in incidents]
    if not view["runs"]:
        hint = "No run is open. Start one with `stallwatch run app.py`, or set STALLWATCH_STORE."
        return Group(*top, Text(), _line(hint, "dim", False))
    room = None if height is None else height - len(top) - 3
    table, shown = _table(view, room, wide=width >= WIDE or not fit)
    rest = view["open_runs"] - shown
    more = [_line(f"and {rest:,} more, none quieter than these", "dim", fit)] if rest else []
    return Group(*top, Text(), table, *more)


def _headline(view: Data) -> str:
    lost = sum(process["lost"] for process in view["processes"])
    counts = [
        _count(view["open_runs"], "run", "runs"),
        _count(len(view["processes"]), "process", "processes") + (f" ({lost} lost)" * bool(lost)),
        _count(len(view["incidents"]), "incident", "incidents"),
    ]
    if view["damaged"]:
        counts.append(_count(view["damaged"], "damaged record", "damaged records") + " skipped")
    return f"{', '.join(counts)} in {view['store']}"


def _table(view: Data, room: int | None, wide: bool) -> tuple[Table, int]:
    processes = {p["id"]: f"{p['program']} {p['pid']}@{p['host']}" for p in view["processes"]}
    rows: list[list[Text]] = []
    shown, with_ids = 0, wide and any(run["ids"] for run in view["runs"])
    for run in view["runs"]:
        if room is not None and len(rows) >= room:
            break
        steps = [(_step(step), processes.get(step["process"], "")) for step in run["steps"]]
        most = len(steps) if room is None else min(STEPS_ON_SCREEN, room - len(rows))
        if len(steps) > most:
            steps[most - 1 :] = [(Text(f"… {len(steps) - most + 1:,} more steps", "dim"), "")]
        cells = [
            _text(run["id"]),
            _text(run["name"], "bold"),
            *([_text(listed(run["ids"]), "dim")] if with_ids else []),
            _text(run["state"].replace("_", " "), _CALM.get(run["state"], "bold red")),
            _text(spoken(run["quiet_for"])),
            _text(f"{run['steps_completed']:,}"),
        ]
        for step, process in steps:
            rows.append([*cells, step, *([_text(process, "dim")] if wide else [])])
            cells = [Text()] * len(cells)
        shown += 1
    cut = room is not None
    columns = [
        Column("ID", no_wrap=True, max_width=(36 if wide else 18) if cut else None),
        Column("RUN", no_wrap=True, max_width=(24 if wide else 14) if cut else None),
        *([Column("IDS", no_wrap=True, max_width=28 if cut else None)] if with_ids else []),
        Column("STATE", no_wrap=True),
        Column("QUIET", no_wrap=True, justify="right"),
        Column("DONE", no_wrap=True, justify="right"),
        Column("OPEN STEPS", no_wrap=cut, ratio=1, overflow="ellipsis" if cut else "fold"),
        *([Column("PROCESS", no_wrap=True, max_width=28 if cut else None)] if wide else []),
    ]
    table = Table(*columns, box=None, pad_edge=False, expand=cut)
    for row in rows:
        table.add_row(*row)
    return table, shown


def _step(step: Data) -> Text:
    text = _text(" → ".join(step["path"][1:])) or Text("none", "dim")
    for wait in step["waiting_on"]:
        text += _text(
            " waits on " + (" or " if wait["any"] else " and ").join(wait["names"]), "cyan"
        )
    return text + Text(" (paused)" if step["paused"] else f" ({spoken(step['quiet_for'])})", "dim")


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _text(words: str, style: str = "") -> Text:
    return Text.assemble((plain(words, 2000), style))


def _line(words: str, style: str, fit: bool) -> Text:
    return Text(plain(words, 2000), style, no_wrap=fit, overflow="ellipsis" if fit else "fold")
