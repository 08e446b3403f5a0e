"""`incident_log`: a JSON Lines file, which several processes may share."""

from __future__ import annotations

import os
from pathlib import Path

from stallwatch.engine.hooks import hookimpl
from stallwatch.model.incident import Incident


class IncidentLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    @hookimpl
    def stallwatch_incident(self, incident: Incident) -> None:
        line = incident.to_json().encode() + b"\n"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Opened each time, so that the file can be rotated; one write, so that lines never mix.
        with self._path.open("ab", buffering=0) as file:
            file.write(b"\n" + line if self._is_cut() else line)

    def _is_cut(self) -> bool:
        """A crash or a full disk leaves half a line, which must not spoil the next."""
        if not self._path.is_file() or not self._path.stat().st_size:
            return False
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"
