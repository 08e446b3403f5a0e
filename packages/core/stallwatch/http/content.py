"""Tells real content from keep-alives, in the chunks of a response body. It alters nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from stallwatch.model.guard import guarded

EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
LONG_LINE = 4096  # an unfinished event of this size is content on its way

_PING = rb"(?:ping|keep[-_]?alive|heartbeat)"
# What opens a reply before the model has produced anything, in OpenAI's and Anthropic's streams.
_PREAMBLE = (
    rb"message_start|content_block_start"
    rb"|response\.(?:created|queued|in_progress|output_item\.added|content_part\.added)"
)
_PING_EVENT = re.compile(rb"event:\s*" + _PING + rb"\s*", re.IGNORECASE)
_BLANK_DATA = re.compile(rb'data:\s*(?:\{\s*\}|[\["]?' + _PING + rb'["\]]?)?\s*', re.IGNORECASE)
# Quotes within JSON text are escaped, so these match structure and never what a model wrote.
_TOKEN = re.compile(rb'"delta": ?(?:\{"content": ?)?"[^"]')  # the usual event, known at a glance
_HOLLOW_TYPE = re.compile(rb'"type": ?"(?:' + _PING + rb"|" + _PREAMBLE + rb')"')
_HOLLOW_DELTA = re.compile(rb'"delta": ?\{(?: ?(?:"role": ?"\w+"|"\w+": ?(?:""|null|\[\])),?)* ?\}')
_PING_LINE = re.compile(rb'\s*\{\s*(?:"(?:type|event)": ?"' + _PING + rb'"[^{}]{0,80})?\}\s*')
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')


class Events:
    """Server-sent events. Comments, pings, preambles and empty deltas are no content."""

    __slots__ = ("_in_ping", "_rest")

    def __init__(self) -> None:
        self._rest = b""  # the start of a line that has not ended yet
        self._in_ping = False

    def __call__(self, chunk: bytes) -> bool:
        lines = (self._rest + chunk).splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        self._rest = rest[:LONG_LINE]
        found = False
        for line in lines:
            if line.startswith(b"data:"):
                found = found or not (self._in_ping or _is_hollow(line))
                self._in_ping = False
            elif line.startswith(b"event:"):
                self._in_ping = _PING_EVENT.fullmatch(line) is not None
        if not found and len(rest) > LONG_LINE and rest.startswith(b"data:"):
            return not (self._in_ping or chunk.isspace() or _is_hollow(rest))
        return found


def _is_hollow(line: bytes) -> bool:
    return not _TOKEN.search(line) and bool(
        _BLANK_DATA.fullmatch(line)
        or _HOLLOW_DELTA.search(line)
        or _HOLLOW_TYPE.search(line)
        or _NO_CHOICES.search(line)
    )


def _is_more_than_padding(chunk: bytes) -> bool:
    return bool(chunk) and not chunk.isspace()


def _is_more_than_pings(chunk: bytes) -> bool:
    return any(line.strip() and not _PING_LINE.fullmatch(line) for line in chunk.splitlines())


def is_event_stream(content_type: str) -> bool:
    return "text/event-stream" in content_type.lower()


def sieve(library: Any, headers: Any, *, model: bool) -> Callable[[bytes], bool]:
    """A function that is given each chunk in turn, and says whether it brings real content."""
    kind = headers.get("content-type", "")
    events, lines = is_event_stream(kind), "ndjson" in kind or "jsonl" in kind
    has_content: Callable[[bytes], bool]
    has_content = Events() if events else _is_more_than_pings if lines else _is_more_than_padding
    encoding = headers.get("content-encoding")
    if not encoding or not (events or model):  # a download isn't worth unpacking twice
        return has_content
    with guarded("finding the decoder of a compressed reply"):
        twin = library.Response(200, headers={"content-encoding": encoding}, content=iter(()))
        return _Unpacked(twin._get_content_decoder().decode, has_content, library.DecodingError)
    return bool


class _Unpacked:
    def __init__(
        self,
        decode: Callable[[bytes], bytes | Iterable[bytes]],  # httpx, or httpx2
        has_content: Callable[[bytes], bool],
        damaged: type[Exception],
    ) -> None:
        self._decode, self._has_content, self._damaged = decode, has_content, damaged

    def __call__(self, chunk: bytes) -> bool:
        try:
            unpacked = self._decode(chunk)
            pieces = [unpacked] if isinstance(unpacked, bytes) else unpacked
            return sum(map(self._has_content, pieces)) > 0
        except self._damaged:  # the client meets the same error, and reports it
            return True
