"""Finds the body in the bytes that an HTTP/1.1 server sends after its headers."""

from __future__ import annotations

from math import inf

MAX_LINE = 1 << 16  # a chunk's size line; the client refuses a longer one


class Framing:
    """Is given the bytes in turn, and returns the body's part of them. It alters nothing."""

    def __init__(self, *, chunked: bool, length: int | None) -> None:
        self._chunked, self._line = chunked, b""
        self._left: float = 0 if chunked else inf if length is None else length
        self.ended = not chunked and length == 0
        self.ends_at_close = not chunked and length is None

    def __call__(self, data: bytes) -> bytes:
        if not self._chunked:
            self._left -= len(data)
            self.ended = self._left <= 0
            return data
        data, start, left, body = self._line + data, 0, int(self._left), []
        while not self.ended:
            if left:
                body.append(data[start : start + left])
                start += left
                if left := max(start - len(data), 0):
                    break
            # Skips the line break after a chunk, which `int` takes for a blank before the size.
            if (end := data.find(b"\n", start + 2)) < 0:
                break
            try:
                left = max(int(data[start:end].partition(b";")[0], 16), 0)
            except ValueError:  # the client meets the same error, and reports it
                left = 0
            start, self.ended = end + 1, not left
        self._line, self._left = data[start:][:MAX_LINE], left
        return b"".join(body)
