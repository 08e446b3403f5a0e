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
        body, start = [], 0
        while start < len(data) and not self.ended:
            if self._left:
                body.append(piece := data[start : start + int(self._left)])
                start, self._left = start + len(piece), self._left - len(piece)
            elif (end := data.find(b"\n", start)) < 0:
                self._line = (self._line + data[start:])[:MAX_LINE]
                break
            else:
                self._read_size(self._line + data[start:end])
                start, self._line = end + 1, b""
        return b"".join(body)

    def _read_size(self, line: bytes) -> None:
        if size := line.partition(b";")[0].strip():  # each chunk is followed by an empty line
            try:
                self._left = max(int(size, 16), 0)
            except ValueError:  # the client meets the same error, and reports it
                self._left = 0
            self.ended = not self._left
