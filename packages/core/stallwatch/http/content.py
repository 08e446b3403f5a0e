"""Tells real content from keep-alives and errors, in the chunks of a body. It alters nothing.

The classes here cut a body into events, and `events.py` says what each one means.
"""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from stallwatch.http import events
from stallwatch.http.tokens import Tokens
from stallwatch.model.guard import guarded

EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
LONG_EVENT = 1 << 18  # bytes; an unfinished event of this size is content on its way

_PING = events.PING.encode()
_PING_EVENT = re.compile(rb"event:\s*(?:%b)\s*" % _PING, re.IGNORECASE)
_BLANK = re.compile(rb'\s*(?:[\["]?(?:%b)["\]]?\s*)?' % _PING, re.IGNORECASE)
# A delta whose first field, after labels and empty ones, has text: content, with no decoding.
# Quotes within JSON text are escaped, so this matches structure and never what a model wrote.
_LABEL = rb'"(?:role|type)"'
_TOKEN = re.compile(
    rb'"delta": ?(?:\{(?:(?:%b: ?"\w+"|"\w+": ?(?:null|"")), ?)*+(?!%b)"\w+": ?)?'
    rb'"(?:\s|\\[ntr])*+[^"]' % (_LABEL, _LABEL)
)
_ERROR_BODY = re.compile(rb'\s*\{\s*"error"\s*:')
_AWS_TYPE = re.compile(rb":(event|exception)-type\x07\x00(.)", re.DOTALL)
_AWS_PRELUDE = struct.Struct("!II4x")  # the lengths of a message and of its headers, a checksum


class Sieve:
    """Is given each chunk in turn, and says whether it brings real content.

    This one is for a body in one piece, where only whitespace is no content.
    """

    def __init__(self, *, model: bool = True) -> None:
        self.error = 0  # the HTTP status that an error in a model's reply stands for
        self._model, self._begun = model, False
        self._rest = b""  # the start of an event that has not ended yet

    def __call__(self, chunk: bytes) -> bool:
        if not chunk or chunk.isspace():
            return False
        first, self._begun = not self._begun, True
        return self._has_content(chunk) if first and _ERROR_BODY.match(chunk) else True

    def _has_content(self, data: bytes) -> bool:
        if _TOKEN.search(data):
            return True
        if _BLANK.fullmatch(data):
            return False
        try:
            event = msgspec.json.decode(data)
        except (ValueError, RecursionError):
            return True
        if self._model and (status := events.error_status(event)):
            self.error = status
            return False
        return events.has_content(event)


class JsonLines(Sieve):
    def __call__(self, chunk: bytes) -> bool:
        lines = (self._rest + chunk).splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        self._rest = rest[:LONG_EVENT]
        found = False
        for line in lines:
            found |= bool(line) and self._line(line)
        if not found and len(rest) > LONG_EVENT:
            return not chunk.isspace() and self._line(rest)
        return found

    def _line(self, line: bytes) -> bool:
        return self._has_content(line)


class ServerSentEvents(JsonLines):
    _in_ping = False

    def __call__(self, chunk: bytes) -> bool:
        # One token among whole events settles it, if none of them can be an error.
        whole, _, rest = chunk.rpartition(b"\n\n")
        if _TOKEN.search(whole) and b"rror" not in self._rest + whole:
            self._rest, self._in_ping = rest[:LONG_EVENT], False
            return True
        return super().__call__(chunk)

    def _line(self, line: bytes) -> bool:
        if line.startswith(b"data:"):
            in_ping, self._in_ping = self._in_ping, False
            return not in_ping and self._has_content(line[5:])
        if line.startswith(b"event:"):
            self._in_ping = _PING_EVENT.fullmatch(line) is not None
        return False


class AwsEvents(Sieve):
    """Bedrock's binary event stream. A message has a prelude, headers, JSON and a checksum."""

    def __call__(self, chunk: bytes) -> bool:
        data, start, found = self._rest + chunk, 0, False
        while len(data) - start >= _AWS_PRELUDE.size:
            size, header_size = _AWS_PRELUDE.unpack_from(data, start)
            if not _AWS_PRELUDE.size <= size <= LONG_EVENT:
                self._rest = data[start : start + _AWS_PRELUDE.size]  # all the rest is content
                return True
            if start + size > len(data):
                break
            message = data[start + _AWS_PRELUDE.size : start + size - 4]
            found |= self._message(message[:header_size], message[header_size:])
            start += size
        self._rest = data[start:]
        return found

    def _message(self, headers: bytes, payload: bytes) -> bool:
        if (header := _AWS_TYPE.search(headers)) is None:
            return True
        name = headers[header.end() :][: ord(header[2])].decode()
        if header[1] == b"exception":
            self.error = events.status_of(name) if self._model else 0
            return not self._model
        if name == "chunk" and self._model:  # it wraps an event in the model's own format
            payload = base64.b64decode(msgspec.json.decode(payload).get("bytes", ""))
        return not events.is_ping_or_preamble(name) and self._has_content(payload)


class _Compressed(Sieve):
    def __init__(self, decode: Callable[[bytes], bytes | Iterable[bytes]], inner: Sieve) -> None:
        super().__init__()
        self._decode, self._inner = decode, inner

    def __call__(self, chunk: bytes) -> bool:
        try:
            unpacked = self._decode(chunk)
            pieces = [unpacked] if isinstance(unpacked, bytes) else list(unpacked)
        except Exception:  # the client meets the same error, and reports it
            return True
        found = sum(map(self._inner, pieces)) > 0
        self.error = self._inner.error
        return found


class _Counted(Sieve):
    def __init__(self, tokens: Tokens, inner: Sieve) -> None:
        super().__init__()
        self._tokens, self._inner = tokens, inner

    def __call__(self, chunk: bytes) -> bool:
        self._tokens.read(chunk)
        found, self.error = self._inner(chunk), self._inner.error
        return found


_BY_TYPE: dict[str, type[Sieve]] = {
    "text/event-stream": ServerSentEvents,
    "ndjson": JsonLines,
    "jsonl": JsonLines,
    "vnd.amazon.eventstream": AwsEvents,
}


def sieve(library: Any, headers: Any, *, model: bool, tokens: Tokens | None = None) -> Sieve:
    """The sieve for a body. `library` is the module that will unpack it, if it is compressed."""
    media = headers.get("content-type", "").lower()
    kind = next((kind for name, kind in _BY_TYPE.items() if name in media), Sieve)
    plain = kind(model=model) if tokens is None else _Counted(tokens, kind(model=model))
    if not (encoding := headers.get("content-encoding")):
        return plain
    if library is not None and (model or kind is not Sieve):  # a download isn't unpacked twice
        with guarded("finding the decoder of a compressed reply"):
            return _Compressed(_decoder(library, encoding), plain)
    return Sieve(model=False)


def _decoder(library: Any, encoding: str) -> Any:
    headers = {"content-encoding": encoding}
    if library.__name__ != "urllib3":
        return (
            library.Response(200, headers=headers, content=iter(()))._get_content_decoder().decode
        )
    twin = library.HTTPResponse(headers=headers, preload_content=False)
    twin._init_decoder()
    return bytes if twin._decoder is None else twin._decoder.decompress
