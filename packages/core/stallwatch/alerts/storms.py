"""Folds the incidents of one cause into a few pushes. No I/O here, and the time is given.

A storm is told of at once, updated when its count has changed and settled, and called off once.
It outlives its last incident for a moment, because under a recovery policy the incidents of one
outage don't overlap.

A warning that becomes more urgent moves to a storm of its new priority, with a new topic, since a
pager takes a second alert on one topic for a duplicate and wakes nobody.

Another process, such as an earlier monitor, may have told of a storm, under the topic of any one of
its incidents. So their all-clear waits until none of that cause is open any more.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from math import inf

from stallwatch.alerts.causes import cause_of
from stallwatch.alerts.push import Push
from stallwatch.model import text
from stallwatch.model.durations import spoken
from stallwatch.model.fields import QUIET, URGENT
from stallwatch.model.incident import Incident

HOLD = 0.05  # the first push waits this long for company
CALM = 5.0  # an update waits for the count to stand still this long
UPDATE_GAP, MAX_UPDATE_GAP = 60.0, 900.0  # between updates; it doubles with each
UPDATE_PRIORITY = 5
LINGER = 2.0  # before the recovery message of a storm of several incidents
FLAPS, FLAP_WINDOW = 3, 60.0  # the third storm of a cause within this time lingers as long
RECHECK = 1.0  # between two looks at what is open elsewhere, while an all-clear waits for that
STALE = 600.0  # an incident this long after the last of its cause is news again
MAX_NEW_STORMS = 30  # a minute; further causes share one storm
MAX_STORMS = 1000  # past this the oldest is forgotten
MAX_MEMBERS = 100_000  # past this a new storm begins
MAX_NAMES = 5
LOSS_WINDOW = 3.0  # processes that are lost further apart than this did not die together
MAX_LOST_NAMED = 20
MAX_TOPICS = 200  # that one recovery closes besides its own

_MIXED, _LOST = "mixed", "process_lost"
_STAGES = _FAILED, _OPEN = "recovery failed", "open"  # an incident can be in one storm of each


def _topics(incident: Incident) -> list[str]:
    """The topics that an incident has had, unless it was folded into another's storm."""
    return [incident.id, *([f"{incident.id}-{incident.urgency}"] if incident.urgency else [])]


def _cause(incident: Incident) -> Hashable:
    """What a process was doing says little of why it was lost."""
    return _LOST if incident.kind == _LOST else cause_of(incident)


class Storm:
    def __init__(
        self, key: Hashable, first: Incident, now: float, flapping: bool, mixed: bool
    ) -> None:
        self.key, self.first, self.last, self.flapping = key, first, first, flapping
        self.topic = _topics(first)[-1] if first.status == "escalated" else first.id
        self.other_topics: dict[str, None] = {}
        self.mixed = mixed  # it holds the causes that are too many to have a storm each
        self.of_losses = not mixed and first.kind == _LOST
        self.lost: list[str] = []
        self.began = self.joined = self.changed = self.untold_since = now
        self.open: set[str] = set()
        self.runs: dict[str, str] = {}  # id -> name
        self.outcomes: Counter[str] = Counter()
        self.count = self.stopped = 0
        self.told: tuple[int, int] | None = None  # the count and how many were open
        self.next_update, self.gap = -inf, UPDATE_GAP
        self.held_until = -inf

    def note(self, incident: Incident, now: float) -> None:
        if self.told == self._tally:
            self.untold_since = now
        self.last, self.changed = incident, now
        if incident.id in self.open:
            self.open.remove(incident.id)
        else:
            self.count, self.joined = self.count + 1, now
            self.runs[incident.run_id or incident.id] = incident.run
            if self.of_losses and len(self.lost) < MAX_LOST_NAMED:
                self.lost.append(text.lost_process(incident))
            if incident.status != "resolved":
                self.open.add(incident.id)
        if incident.status == "resolved" and incident.outcome:
            self.outcomes[incident.outcome] += 1
        self.stopped += incident.status == "resolved" and not incident.all_clear

    def remove(self, incident: Incident) -> None:
        """It has moved to another storm, which is no news here."""
        self.open.remove(incident.id)
        self.runs.pop(incident.run_id or incident.id, None)
        self.count -= 1
        self.told = self.told and (self.told[0] - 1, self.told[1] - 1)

    def close_too(self, topics: list[str]) -> None:
        others = (topic for topic in topics if topic != self.topic)
        self.other_topics.update(dict.fromkeys(islice(others, MAX_TOPICS - len(self.other_topics))))

    @property
    def _tally(self) -> tuple[int, int]:
        return self.count, len(self.open)

    @property
    def _has_recovery(self) -> bool:
        """After a failed recovery, the end is told by the storm in which its incident opened."""
        return self.last.is_news and not self.first.recovery_failed

    def due(self) -> float:
        if self.held_until > -inf:
            return self.held_until
        if self.told is None:
            return self.began + HOLD
        if not self.open:
            linger = FLAP_WINDOW if self.flapping else LINGER if self.count > 1 else HOLD
            return min(self.changed + linger, self._update_due() if self.flapping else inf)
        return self._update_due()

    def _update_due(self) -> float:
        grown = self.told is None or self.told[0] != self.count
        if not grown and (self.told == self._tally or not self.open or not self._has_recovery):
            return inf
        if grown and self.of_losses:
            return self.began + LOSS_WINDOW
        settled = min(self.changed + CALM, self.untold_since + UPDATE_GAP)
        return max(settled if self.open else self.untold_since + UPDATE_GAP, self.next_update)

    def is_over(self, now: float) -> bool:
        calm = not self.flapping or now >= self.changed + FLAP_WINDOW
        return self.told is not None and not self.open and calm

    def alert(self, now: float) -> Push:
        """The first push, or an update."""
        title, lines, priority = text.title(self.first), text.body(self.first), self.first.priority
        if self.count > 1:
            title = f"{self._many()}: {title}"
            lines = [self._who(), *lines]
        if self.told is not None:
            title, priority = f"Update, {title}", min(priority, UPDATE_PRIORITY)
            if self._has_recovery:
                lines.insert(0, f"{len(self.open)} open, {self.count - len(self.open)} resolved.")
            self.next_update, self.gap = now + self.gap, min(self.gap * 2, MAX_UPDATE_GAP)
        self.told = self._tally
        return Push(title, lines, priority, self.topic)

    def last_word(self, now: float) -> Push | None:
        if not self._has_recovery:
            return self.alert(now) if self.told and self.told[0] != self.count else None
        title, lines = text.title(self.last), text.body(self.last)
        if self.count > 1:
            what = "incident" if self.mixed else text.noun(self.first)
            lasted = spoken(self.changed - self.began)
            title = f"Resolved after {lasted}: the {what} in {self._many()}"
            if self.stopped:
                aborted = f"{self.stopped} of {self._many()} aborted"
                title = f"Stopped after {lasted}: {aborted} for the {what}"
            outcomes = self.outcomes.most_common(MAX_NAMES)
            lines = [self._who(), *(f"{count} × {outcome}" for outcome, count in outcomes)]
        return Push(title, lines, QUIET, self.topic, not self.stopped, [*self.other_topics])

    def _many(self) -> str:
        if self.of_losses:
            return f"{self.count} processes"
        of_runs = self.first.run_id is not None and len(self.runs) > 1
        return f"{len(self.runs)} runs" if of_runs else f"{self.count} cases"

    def _who(self) -> str:
        if self.of_losses:
            unnamed = self.count - len(self.lost)
            return f"Lost together: {'; '.join(self.lost)}{f' and {unnamed} more' * bool(unnamed)}."
        counts = Counter(self.runs.values())
        names = [f'"{name}"' + f" ×{n}" * (n > 1) for name, n in counts.most_common(MAX_NAMES)]
        more = f" and {len(counts) - MAX_NAMES} more" * (len(counts) > MAX_NAMES)
        head = "Too many causes to push each (see the log)" if self.mixed else "One cause"
        return f"{head}, in {', '.join(names)}{more}."


class Storms:
    def __init__(self, open_elsewhere: Callable[[], Iterable[Incident]] = tuple) -> None:
        self._open_elsewhere = open_elsewhere
        self._all: dict[Storm, None] = {}
        self._by_key: dict[Hashable, Storm] = {}
        self._by_incident: dict[tuple[str, str], Storm] = {}
        self._recent: deque[Storm] = deque(maxlen=MAX_NEW_STORMS)
        self.dropped = 0  # incidents that were forgotten before anyone was told

    def add(self, incident: Incident, now: float) -> None:
        if incident.status == "resolved":
            return self._resolve(incident, now)
        stage = _FAILED if incident.recovery_failed else _OPEN
        opened = self._by_incident.get((incident.id, _OPEN))
        worse = stage == _OPEN and opened is not None and incident.priority > opened.first.priority
        if (incident.id, stage) in self._by_incident and not worse:
            return
        storm = self._storm_for(incident, stage, now)
        if storm is opened:
            return
        if opened is not None and worse:
            opened.remove(incident)
            if not opened.count:
                self._forget(opened)
                storm.close_too([opened.topic, *opened.other_topics] if opened.told else [])
        elif opened is not None and not storm.count:
            storm.topic = opened.topic
        self._by_incident[incident.id, stage] = storm
        storm.note(incident, now)

    def _resolve(self, incident: Incident, now: float) -> None:
        for stage in _STAGES:
            if storm := self._by_incident.pop((incident.id, stage), None):
                storm.note(incident, now)
        if storm is None and incident.is_news:  # another process told of its opening
            storm = self._storm_for(incident, "resolved" if incident.all_clear else "stopped", now)
            storm.note(incident, now)
            storm.close_too(_topics(incident))
            storm.told = storm.told or (0, 0)

    def _storm_for(self, incident: Incident, stage: str, now: float) -> Storm:
        key: Hashable = (stage, incident.priority, _cause(incident))
        if storm := self._current(key, now):
            return storm
        recent = [storm for storm in self._recent if now < storm.began + FLAP_WINDOW]
        if mixed := len(recent) == MAX_NEW_STORMS and stage in _STAGES:
            key = _MIXED, stage, incident.priority >= URGENT
            if storm := self._current(key, now):
                return storm
        repeats = sum(storm.key == key for storm in recent) + 1
        flapping = incident.kind != _LOST and repeats >= FLAPS
        storm = self._by_key[key] = Storm(key, incident, now, flapping, mixed)
        self._all[storm] = None
        self._recent.append(storm)
        if len(self._all) > MAX_STORMS:
            oldest = next(iter(self._all))
            self.dropped += oldest.count if oldest.told is None else 0
            self._forget(oldest)
        return storm

    def _current(self, key: Hashable, now: float) -> Storm | None:
        storm = self._by_key.get(key)
        if storm and storm.of_losses and now >= storm.began + LOSS_WINDOW:
            return None
        fresh = FLAP_WINDOW if storm and storm.mixed else STALE
        return storm if storm and now < storm.joined + fresh and storm.count < MAX_MEMBERS else None

    def due(self) -> float:
        return min((storm.due() for storm in self._all), default=inf)

    def take(self, now: float, *, flush: bool = False) -> Push | None:
        """The next push that is due. With `flush`, also one that would be held back."""
        held: set[Storm] = set()
        while waiting := [storm for storm in self._all if storm not in held]:
            storm = min(waiting, key=Storm.due)
            if storm.due() > now and not (flush and storm.due() < inf):
                break
            if storm.first.all_clear and self._goes_on_elsewhere(_cause(storm.first)):
                storm.held_until = now + RECHECK
                held.add(storm)
                continue
            storm.held_until = -inf
            if not storm.is_over(inf if flush else now):
                return storm.alert(now)
            self._forget(storm)
            if push := storm.last_word(now):
                return push
        return None

    def _goes_on_elsewhere(self, cause: Hashable) -> bool:
        others = (e for e in self._open_elsewhere() if (e.id, _OPEN) not in self._by_incident)
        return any(_cause(each) == cause for each in others)

    def _forget(self, storm: Storm) -> None:
        del self._all[storm]
        if self._by_key.get(storm.key) is storm:
            del self._by_key[storm.key]
        for key in [(id, stage) for id in storm.open for stage in _STAGES]:
            if self._by_incident.get(key) is storm:
                del self._by_incident[key]
