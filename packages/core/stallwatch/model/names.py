"""Makes any name safe to show. Every name in an incident or a store passes through here."""

from __future__ import annotations

import re

MAX_NAME = 120

# A password may hold "/", "?" or "@" unescaped, so all up to the last "@" goes, unless a path has
# begun before any ":" has.
_URL = re.compile(
    r"""://(?:[^\s/:]*:\S*@|[^\s/]*@)?(?P<host>[^\s/?#;]*)(?P<path>[^\s?#;]*)[^\s"]*"""
)
_TOKEN = re.compile(r"(?<=/)(?:[^/]{20,}|[^/:=]*[:=][^/]*)")


def plain(name: object, limit: int = MAX_NAME) -> str:
    """A name as one line of bounded length, with no credentials, that can't steer a terminal."""
    text = without_credentials(str(name))
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def without_credentials(text: str) -> str:
    """Each URL loses its user, password and query, and what in its path could be a token."""
    if "://" not in text:
        return text
    return _URL.sub(lambda url: f"://{url['host']}{_TOKEN.sub('***', url['path'])}", text)
