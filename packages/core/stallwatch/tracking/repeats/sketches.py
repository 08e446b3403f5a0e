"""Sketches of inputs and results: hashes of their words, for telling near-equal from new.

Of a large value only the start, the middle and the end are read, so size has no bearing on cost.
"""

from __future__ import annotations

import contextlib
import json
from itertools import islice, pairwise
from typing import Any, NamedTuple

from stallwatch.model.lazy import Pattern
from stallwatch.tracking.repeats.fingerprints import SCALARS, reducer_of

WINDOW = 6000  # characters that are read
SHORT = 400  # up to this length, a result can be a receipt, a status or an error
ENDS = 160
MAX_ITEMS = 60  # of one list or table
MAX_VALUES = 1000

SENTENCE_END = Pattern(r"[.!?]+(?:\s|$)|\n")
_TOKEN = Pattern(r"(\w+(?:[-:.]\w+)*)")
_ESCAPE = Pattern(r"\\(?:u([\da-fA-F]{4})|n)")
_LEFT_OUT = "___"

_TIME = Pattern(
    r"""(?x)  [\d-]+t\d\d:[\d:.-]+z? | \d\d?:\d\d:[\d:.-]+z? | [\d.]+(?:ms|s)
        | 1\d{9}(?:\d{3}){0,3}(?:\.\d+)?      # Unix time
        | \d+(?:\.\d+){3}:[3-6]\d{4}          # a client's port"""
)
_REQUEST = "(?:req|resp|trace|span|corr|call|run|msg|query|search|session|log|error|pytest|tmp)"
# Letters and digits by turns, a long number, or a request's. ORD-1042 and scan_7.pdf are names.
_ID = Pattern(
    rf"(?=.{{8}})(?:{_REQUEST}|.*?(?:\d[a-z]++\d|[a-z]\d++[a-z]|[a-z][-_]?\d{{7}}))"
    r"|(?=.*[a-f])[\da-f]{6,}$"
)
_OF_A_REQUEST = Pattern(
    r"(?<![a-z])(?:req(?:uest)?|response|trace|span|correlation|ref(?:erence)?|etag)(?:id|(?![a-z]))"
)
# A number after one of these words, or before a unit of time, is no news either.
_LABEL = Pattern(
    rf"(?:.*[_-])?(?:{_REQUEST}[a-z]*[_-]?id|pid|ts|ms|seconds|took|attempt|retry|nonce)|ref|reference"
    r"|.*(?:time|timestamp|elapsed|latency|duration)(?:ms)?|.+_at"
)
_UNITS = frozenset({"ms", "s", "sec", "secs", "seconds", "milliseconds"})
# Unless the time is a share of a whole, as in "10 s of 600 s" or "10 s von 600 s".
_TIME_DONE = Pattern(
    r"(?<![\d:])(?:\d+ ?(?:s|secs?|seconds)|\d+:\d\d:\d\d)"
    r"(?= ?/ ?\d| (?:out )?of \d| \w+ \d+ ?s\b| left| rest| remain)"
)
# A grid or a progress bar: six numbers, symbols or very short words, or one thing three times.
_DRAWING = Pattern(
    r"""(?x)  (?: (?> \b\d+(?:[-:.]\d+)*\b | \b\w\w?\b | [^\w\s"',:{}\[\]] ) [\s"',:\[\]]*+ ){6,}
        | \b([^\W_]\w*+)(?:\W++\1\b){2,}(?:\W++\w+)? | ([^\w\s.!?*`"'\])}])\2{2,}"""
)
_EXACT = Pattern(r"\b\d+|[*/%=<>^]| [-+] ")  # numbers and operators
_HOW_TO_READ = Pattern(
    r"(?i)(?:next_?)?(?:page(?:_?(?:token|num\w*))?|cursor)|offset|skip|limit|max_?results|top_?k"
    r"|timeout|reason(?:ing)?|thought|explanation"
)


class Sketch(NamedTuple):
    words: frozenset[int]
    facts: int  # what must be exactly equal: numbers, drawings, and an input's one-word values
    pairs: frozenset[int] = frozenset()  # of neighbouring words, within sentences
    ending: frozenset[int] = frozenset()  # the last words, where a log has its news
    layout: int = 0  # how often each word comes under each key or heading, in whatever order
    ids: int = 0  # how many ids and times were left out
    echoes: bool = False  # a result that names its input


def text_of(value: object) -> str | None:
    """A bounded part of a value as text, or None if it holds what can't be read."""
    if type(value) is not str:
        if (values := _values(value, keys=True)) is None:
            return None
        # A key stays on its value's line, since it tells an id or a time from a count.
        value = "\n".join(values).replace(":\n", ": ")
    # As JSON writes it, a word with an accent would pass for an id.
    return str(_ESCAPE.sub(lambda code: chr(int(code[1] or "a", 16)), _excerpt(value)))


def sketch_ends(text: str) -> frozenset[int]:
    """The pairs of words at both ends, where most long results show that they are new."""
    return frozenset(map(hash, pairwise(_TOKEN.findall(f"{text[:ENDS]} {text[-ENDS:]}"))))


def sketch_result(text: str, echoed: frozenset[int], *, ids_count: bool = False) -> Sketch:
    """Ids, times and the words of the input, which many results echo, are left out."""
    parts = [*_TOKEN.split(text.lower()), ""]  # by turns a gap and a token
    facts: list[str] = []
    words, pairs, ids = [], set(), []
    before = last_word = heading = ""
    layout, echoes = 0, False
    for at in range(1, len(parts) - 1, 2):
        token, gap, after = parts[at : at + 3]
        if hash(token) in echoed:
            parts[at], echoes = _LEFT_OUT, True
        elif before.endswith("id") and _OF_A_REQUEST.search(before):
            parts[at] = _LEFT_OUT
        elif token.isalpha() or not any(map(str.isdigit, token)):
            words.append(hash(token))
            if last_word:
                pairs.add(hash((last_word, token)))
            last_word = token
            if gap.startswith((": ", ":\n", '":', "':")):
                heading = token
            else:
                layout += hash((heading, token))
        elif (after in _UNITS and gap == " ") or _is_time(token, before + after):
            ids.append(token)
            parts[at] = _LEFT_OUT
        elif (is_id := before == "id" or _ID.match(token[:80])) or _LABEL.fullmatch(before):
            near = "".join(parts[max(at - 4, 0) : at + 1])
            (facts if ids_count and is_id and not _OF_A_REQUEST.search(near) else ids).append(token)
            parts[at] = _LEFT_OUT
        else:
            facts.append(token)
        before = token
        if gap != " " and SENTENCE_END.search(gap):
            before = last_word = ""
    if len(set(ids)) > max(len(set(words)), 4):  # a list of ids, where they are the content
        facts += ids
    elif ids:
        facts += _TIME_DONE.findall(text, 0, SHORT)
    facts += [each[0] for each in _DRAWING.finditer("".join(parts))]
    exact, ending = hash(tuple(sorted(facts))), frozenset(words[-3:])
    return Sketch(frozenset(words), exact, frozenset(pairs), ending, layout, len(ids), echoes)


def _is_time(token: str, neighbours: str) -> bool:
    return bool(_TIME.fullmatch(token)) and "byte" not in neighbours


def arguments_of(value: Any) -> Any:
    """Some frameworks hand a tool its arguments as JSON."""
    if type(value) is str and value.startswith("{") and len(value) <= WINDOW:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def subject_of(arguments: Any) -> dict[str, object] | None:
    """The arguments that say what to read, if there are others: which page, how much, or why."""
    if type(arguments) is not dict or len(arguments) > MAX_ITEMS:
        return None
    what = {key: item for key, item in arguments.items() if not _HOW_TO_READ.fullmatch(str(key))}
    return what if len(what) < len(arguments) else None


def sketch_input(value: object) -> Sketch | None:
    """Here ids and times count, since they say what to work on. Free text may be reworded."""
    if type(value) is dict and len(value) <= MAX_ITEMS:
        value = [value[key] for key in sorted(value, key=str)]
    if (values := _values(value, keys=False)) is None:
        return None
    tokens = _TOKEN.findall(text := _excerpt(" ".join(values)).lower())
    facts = (*(each.lower() for each in values if " " not in each), *_EXACT.findall(text))
    return Sketch(frozenset(map(hash, tokens)), hash(facts))


def _excerpt(text: Any) -> Any:
    if len(text) <= WINDOW:
        return text
    third, middle = WINDOW // 3, len(text) // 2
    pieces = (text[:third], text[middle : middle + third], text[-third:])
    if type(text) is bytes:
        return b"".join(pieces)
    # A cut can fall inside an id, and half of one would pass for news.
    first, second, last = (piece.split(" ") for piece in pieces)
    return " ".join((*(first[:-1] or first), *(second[1:-1] or second), *(last[1:] or last)))


def _values(value: object, *, keys: bool) -> list[str] | None:
    found: list[str] = []
    waiting: list[Any] = [value]
    size = 0
    for _ in range(MAX_VALUES):
        if not waiting or size > 3 * WINDOW:
            break
        part = waiting.pop()
        kind = type(part)
        if kind is str:
            found.append(_excerpt(part))
            size += len(found[-1])
        elif kind in SCALARS:
            found.append(str(part))
        elif kind is bytes:
            found.append(str(hash(_excerpt(part)) % 10**9))
        elif kind is tuple and keys and len(part) == 2 and type(part[0]) is str:
            found.append(f"{part[0][:SHORT]}:")
            size += len(found[-1])
            waiting.append(part[1])
        elif kind is dict or kind is list or kind is tuple:
            items = part if kind is not dict else part.items() if keys else part.values()
            if not part or len(part) > MAX_ITEMS:
                found.append(f"[{len(part) or ''}]")
            half = MAX_ITEMS // 2
            waiting += islice(reversed(items), max(min(len(part) - half, half), 0))
            waiting += reversed([*islice(items, half)])
        elif reduce := reducer_of(kind):
            waiting.append(reduce(part))
        else:
            return None
    return found
