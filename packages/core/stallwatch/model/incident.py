"""What stallwatch reports: an incident's fields, with its text and its line in the log."""

from __future__ import annotations

import json
from dataclasses import asdict

from stallwatch.model.fields import IncidentFields
from stallwatch.model.text import message


class Incident(IncidentFields):
    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def __str__(self) -> str:
        return message(self)
