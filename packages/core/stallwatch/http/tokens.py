"""Reads the usage that a provider reports, for a call that no framework's model step counts."""

from __future__ import annotations

import re

# Quotes within JSON text are escaped, so this matches structure and never what a model wrote.
_COUNT = re.compile(
    rb'"(?:(total_tokens|totalTokenCount|totalTokens)'  # OpenAI, Gemini, Bedrock
    rb"|((?:cache_creation_|cache_read_)?input_tokens|output_tokens"  # Anthropic
    rb'|(?:prompt_)?eval_count))": ?(\d{1,12})'  # Ollama
)
OVERLAP = 64  # a count can be cut between two chunks


class Tokens:
    """A stream may report a count many times, and the last one holds."""

    def __init__(self) -> None:
        self._total, self._tail = 0, b""
        self._parts: dict[bytes, int] = {}

    def read(self, chunk: bytes) -> None:
        data = self._tail + chunk
        self._tail = data[-OVERLAP:]
        for total, part, count in _COUNT.findall(data):
            if total:
                self._total = int(count)
            else:
                self._parts[part] = int(count)

    @property
    def total(self) -> int:
        return self._total or sum(self._parts.values())
