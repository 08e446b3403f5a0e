"""Whether a finished step has taught its scope anything.

- A result that the scope has not had before is news. Ids, times, order and a few other words make
  no result new. Another number does, and so does a result that has grown, a drawing that has
  changed, a new last word, or a word under another heading.
- Code that hands a step new input is at work on new data, whatever comes back.
- A model is held to more. A known result for new input is news only if it is a receipt, or if the
  input is about something else. The same error, or "nothing found", never is, nor the same
  result for the next page.

Exact fingerprints are cheap. Sketches are dearer, so a run earns them with time.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

from stallwatch.model.lazy import Pattern, lazy
from stallwatch.tracking.repeats import outcomes, sketches
from stallwatch.tracking.repeats.fingerprints import fingerprint, unique
from stallwatch.tracking.repeats.outcomes import CHECKS, ERRORS, HANDS_OUT, READS, WRITES, Outcome
from stallwatch.tracking.repeats.sketches import SHORT, WINDOW, Sketch

MAX_FINGERPRINTS = 2048  # a memory that is full starts again
MAX_WORDS = 8192
NEW_WORDS, NEW_PAIRS = 0.05, 0.3  # the shares that a near-equal result may have
NEW_AT_THE_ENDS = 0.8
FEW_WORDS, IDS_OF_A_PAGE = 8, 2  # a page has more words than a receipt, and a cursor and a time
GROWTH = 8  # characters; ids and times vary in length by less
# In characters: what a run earns in a second, and what a sketch costs besides its text.
PER_SECOND, PER_SKETCH = 50_000, 100
HEAD_START, MOST_SAVED = 0.015, 0.5  # seconds of earnings: the first buys two short sketches
SPARE = 12  # sketches that it can have beyond that, when a loop is suspected

_DRAFT_NUMBER = Pattern(r"(?i)\b(?:draft|revision|version) #?\d+\b")


class Verdict(Enum):
    NEWS = auto()
    REPEAT = auto()
    FRUITLESS = auto()  # something else was tried, and the same error or nothing came back


NEWS, REPEAT, FRUITLESS = Verdict


class Allowance:
    """How much text a run may still sketch, which keeps that to at most 1% of its time."""

    spare = SPARE

    def __init__(self, started: float) -> None:
        self.free_at = started + HEAD_START / 4  # from when it can pay for a long result's ends

    def grants(self, size: int, now: float, suspect: bool) -> bool:
        size = min(size, WINDOW)
        if now + HEAD_START >= self.free_at + (size - SHORT) / PER_SECOND:
            self.free_at = max(self.free_at, now - MOST_SAVED) + (PER_SKETCH + size) / PER_SECOND
            return True
        if suspect and self.spare:
            self.spare -= 1
            return True
        return False


class Lap:
    """A finished step, for as long as it is being judged. Scopes keep only its hashes."""

    asked = False  # a tool call that a model asked for
    reply = False  # a model's answer, which is judged by its text alone
    was_exact = False  # a repeat to the letter, in the scope that judged it last
    was_known = False  # so is its result, though perhaps of another call
    _paid = 0

    def __init__(
        self, name: str, call: int, input: object, output: object, failed: bool, now: float
    ) -> None:
        self.name, self.call, self.failed, self.now = name, call, failed, now
        self.input, self.output = input, output
        got = fingerprint(output)
        self.exact = got is not None
        self.got = got or unique()
        self.result = hash((self.got, name))

    def can_sketch(self, allowance: Allowance, size: int, suspect: bool) -> bool:
        """Whether so much of it may be read. A lap pays once, however many scopes ask."""
        if size > self._paid and allowance.grants(size, self.now, suspect):
            self._paid = size
        return size <= self._paid

    @lazy
    def text(self) -> str | None:
        text = sketches.text_of(self.output)
        return _DRAFT_NUMBER.sub("", text) if self.reply and text else text

    @lazy
    def outcome(self) -> Outcome:
        return outcomes.outcome_of(self.text or "", failed=self.failed)

    @lazy
    def arguments(self) -> Any:
        return sketches.arguments_of(self.input)

    @lazy
    def input_sketch(self) -> Sketch | None:
        return sketches.sketch_input(self.arguments)

    @lazy
    def ends(self) -> frozenset[int]:
        return sketches.sketch_ends(self.text or "")

    @lazy
    def result_sketch(self) -> Sketch:
        echoed = self.input_sketch.words if self.input_sketch else frozenset()
        return sketches.sketch_result(self.text or "", echoed, ids_count=self._hands_out_ids())

    def _hands_out_ids(self) -> bool:
        """Whether a new id is what the call is for. A model that has something written again, with
        the same arguments, is only making duplicates."""
        has_arguments = self.asked and (self.input_sketch is None or self.input_sketch.words)
        only_looks = READS.search(self.name) or CHECKS.search(self.name)
        makes = HANDS_OUT.search(self.name) or not (has_arguments or only_looks)
        return bool(makes) and not self.reply and self.outcome not in (*ERRORS, Outcome.NOTHING)


class Memory(set[int]):
    """The fingerprints that one scope has seen. Threads may share it: a race costs one lap."""

    _size = 0
    _unsettled = 0  # the call whose last result had a few new words

    @lazy
    def _longest(self) -> dict[int, int]:
        """The length of the longest result of each call."""
        return {}

    @lazy
    def _words(self) -> dict[tuple[str, str], set[int]]:
        """By the step's name, and what they were in."""
        return {}

    def has_seen(self, each: int) -> bool:
        """Whether it has seen this fingerprint. It has from now on."""
        if each in self:
            return True
        if len(self) > MAX_FINGERPRINTS:
            self.clear()
        self.add(each)
        return False

    def judge(self, lap: Lap, allowance: Allowance, looping: bool) -> Verdict:
        """First by fingerprints, then by what the call asks, and last by its result's words."""
        lap.was_exact = lap.was_known = self.has_seen(lap.call ^ lap.result)
        if lap.was_exact:
            return REPEAT
        same_call, same_result = self.has_seen(lap.call), self.has_seen(lap.result)
        lap.was_known = same_result
        if not same_call and not lap.asked and not lap.reply:
            return NEWS
        if lap.reply and type(lap.output) is str and outcomes.is_courtesy(lap.output):
            return REPEAT if self.has_seen(hash("all thanks are one reply")) else NEWS
        suspect = looping or same_result or (same_call and not lap.reply)
        if not lap.can_sketch(allowance, SHORT, suspect):
            return REPEAT if same_result and lap.reply else NEWS
        verdict = self._if_known(lap, same_call, same_result) if lap.asked else REPEAT
        next_page = self._is_next_page(lap) and verdict is NEWS
        if verdict is NEWS and not next_page:
            return NEWS
        if not (same_result or self._knows_result(lap, same_call, allowance, suspect)):
            return NEWS
        if next_page:  # it is another one if it names its input, or has records with other ids
            is_same = same_result or not (
                lap.result_sketch.echoes or lap.result_sketch.ids > IDS_OF_A_PAGE
            )
            return REPEAT if is_same and len(lap.ends) > FEW_WORDS else NEWS
        if lap.outcome not in ERRORS:
            has_failed = hash((lap.call, "failed")) in self
            return NEWS if has_failed and not self.has_seen(hash((lap.call, "works"))) else verdict
        # An error is a new item's own if it names the item, or says that it is missing or taken.
        if verdict is FRUITLESS and not outcomes.is_about_an_item(lap.text or ""):
            return FRUITLESS if not same_result and lap.result_sketch.echoes else REPEAT
        return verdict

    def note_failure(self, lap: Lap) -> None:
        """The first time that this call works will be news, whatever it answers."""
        self.add(hash((lap.call, "failed")))

    def _is_next_page(self, lap: Lap) -> bool:
        """Whether a tool that reads has been asked the same before, but for how to read it."""
        others = sketches.subject_of(lap.arguments) if lap.asked else None
        if others is None or not READS.search(lap.name):
            return False
        return self.has_seen(hash((lap.name, fingerprint(others) or unique(), "paged")))

    def _if_known(self, lap: Lap, same_call: bool, same_result: bool) -> Verdict:
        """The verdict on a model's call, should its result be a known one."""
        if (sketch := lap.input_sketch) is None:
            return REPEAT if same_call else NEWS
        known = sketch.words.intersection(self._words.get((lap.name, "input"), ()))
        new_words = self._learn((lap.name, "input"), sketch.words)
        reworded = self.has_seen(hash((lap.name, sketch.facts, True))) and new_words <= 0.5
        writes = WRITES.search(lap.name)  # then each letter counts, and any answer is a receipt
        if same_call or (reworded and not new_words and not writes):
            return REPEAT
        # The same known words around new ones, once more, are a template that is being filled in.
        reworded = reworded and not self.has_seen(hash((lap.name, known)))
        is_long = not lap.exact or (type(lap.output) is str and len(lap.output) > SHORT)
        outcome = Outcome.CONTENT if is_long and not (lap.failed or same_result) else lap.outcome
        if outcome in ERRORS or outcome is Outcome.NOTHING:
            return REPEAT if reworded else FRUITLESS
        return REPEAT if reworded and outcome is Outcome.CONTENT and not writes else NEWS

    def _knows_result(self, lap: Lap, same_call: bool, allowance: Allowance, suspect: bool) -> bool:
        if lap.text is None:
            return False
        if len(lap.text) > SHORT:
            is_new = self._learn((lap.name, "ends"), lap.ends) > NEW_AT_THE_ENDS
            if is_new or not lap.can_sketch(allowance, len(lap.text), suspect):
                return False
        sketch = lap.result_sketch
        name = "" if lap.reply else lap.name  # agents pick up each other's phrases
        goes_on = not sketch.ending.issubset(self._words.get((name, "result"), ()))
        new_words = self._learn((name, "result"), sketch.words)
        # Words have moved, as on a board, if the layout is new though the words have settled.
        is_laid_out_anew = not self.has_seen(hash((lap.call, sketch.layout)))
        moved = is_laid_out_anew and not new_words and lap.call != self._unsettled
        self._unsettled = lap.call if 0 < new_words <= NEW_WORDS else 0
        size = len(lap.output) if type(lap.output) is str else len(lap.text)
        if len(self._longest) > MAX_FINGERPRINTS:
            self._longest.clear()
        longest = self._longest.get(lap.call, size)
        self._longest[lap.call] = max(longest, size)
        return all(
            [  # a list, since each of these must also learn
                lap.reply or not (goes_on or size > longest + GROWTH or (same_call and moved)),
                self.has_seen(hash((name, sketch.facts))),
                new_words <= NEW_WORDS,
                self._learn((name, "result"), sketch.pairs) <= NEW_PAIRS,
                # It differs from all before it: if not in the part that was read, elsewhere.
                not (self.has_seen(hash((name, lap.text))) and lap.exact and size > WINDOW),
            ]
        )

    def _learn(self, key: tuple[str, str], words: frozenset[int]) -> float:
        """The share of these words that is new."""
        if self._size > MAX_WORDS:
            self._words.clear()
            self._size = 0
        known = self._words.setdefault(key, set())
        new = words - known
        known |= new
        self._size += len(new) + (not known)
        return len(new) / len(words) if new else 0.0
