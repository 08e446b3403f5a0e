"""The thread that keeps one process in touch with the store. No step ever waits for it."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from stallwatch.engine.process import is_child
from stallwatch.model.guard import guarded
from stallwatch.store.base import Change, Store, StoreError
from stallwatch.store.knots import Knots
from stallwatch.store.ledger import MAX_RUNS, Ledger
from stallwatch.store.member import Member
from stallwatch.store.peers import Peers
from stallwatch.store.records import Reader, Reply, Request, encode, storable

if TYPE_CHECKING:
    from stallwatch.tracking.runs import Run
    from stallwatch.watchdog import Watchdog

TICK = 0.25
BEAT = 1.0  # between writes when nothing changes, and between tries when the store is down
SHARE_OF_CPU = 0.1  # past it, rounds get rarer, down to one in each BEAT
LAST_WORD = 1.0  # how long an exit waits for the store
SIGN_ON = 0.2  # how long a process's first run does
SIGN_OFF, SIGN_OFF_IN_CHILD = 0.05, 0.5  # and the end of its last open one
MAX_DUMPS = 20  # runs of one id, in one reply


class Publisher:
    def __init__(self, store: Store, watchdog: Watchdog) -> None:
        self.member = Member(store, watchdog)
        self._store, self._clock, self._runs = store, watchdog.clock, watchdog.runs
        self._watchdog = weakref.ref(watchdog)  # one that nobody uses takes this thread with it
        self._ledger = Ledger()
        self._peers = Peers(store, self.member.id, self._ledger)
        self.knots = Knots(self.member, self._peers, self._ledger)
        self._looked_at: set[Run] = set()
        self._ended: deque[tuple[str, float]] = deque(maxlen=MAX_RUNS)
        self._alarm = threading.Event()
        self._waiting: deque[threading.Event] = deque()
        self._stopping = False
        self._latency = 0.0  # of the last write
        self._listed = False  # whether the store may hold an open run of this process
        self._written = -inf
        self._thread = threading.Thread(target=self._run, name="stallwatch-store", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def sign_on(self) -> None:
        """Waits for the first write, or a process that dies at once would never be missed."""
        self._await_round(SIGN_ON)

    def stop(self) -> None:
        self._stopping = True
        self._alarm.set()
        if self._thread.is_alive():
            self._thread.join(self._time_to_leave())
        elif self._thread.ident is None:  # a watchdog on a clock of its own has no threads
            self._leave()

    def _time_to_leave(self) -> float:
        """Never none at all: a goodbye that isn't heard makes a clean exit a loss."""
        watchdog, slow = self._watchdog(), self._latency == inf
        if watchdog is None or self.member.down_since is not None or (slow and is_child()):
            return TICK
        return max(min(LAST_WORD, watchdog.time_to_close), TICK)

    def note_look(self, runs: Iterable[Run]) -> None:
        if len(self._looked_at) < MAX_RUNS:
            self._looked_at.update(runs)

    def note_end(self, run: Run) -> None:
        """A part of a shared run is progress for the others, also if no round ever saw it open."""
        if run.shared and run.progressed > -inf:
            self._ended.append((run.id, run.progressed))

    def note_release(self, run: Run) -> None:
        """On the run's own thread.

        A pool's worker is often terminated right after its last run, with no chance to say
        goodbye. So when the last open run ends, and the store lists one, a store that answers
        promptly hears of it before the caller goes on.
        """
        self.note_end(run)
        if self._listed and not self._runs:
            patience = SIGN_OFF_IN_CHILD if is_child() else SIGN_OFF
            if self._latency < patience / 2:
                self._await_round(patience)

    def _await_round(self, patience: float) -> None:
        done = threading.Event()
        self._waiting.append(done)
        self._alarm.set()
        if not done.wait(patience):
            self._latency = inf

    def _run(self) -> None:
        pause = TICK
        while True:
            self._alarm.wait(pause)
            self._alarm.clear()
            if self._stopping or self._watchdog() is None:
                break
            spent = time.thread_time()
            with guarded("publishing to the store"):
                self.round()
            pause = min(max((time.thread_time() - spent) / SHARE_OF_CPU, TICK), BEAT)
        with guarded("leaving the store"):
            self._leave()

    def round(self) -> None:
        """Publish what has changed, and take in what the store has for this process."""
        member, began = self.member, time.monotonic()
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            if member.down_since is None or began >= self._written + BEAT:
                self._exchange(began)
                if member.down_since is not None:
                    self._written = -inf  # a monitor trusts only the second write after an outage
                member.succeeded()
        except StoreError as error:
            self._latency = inf
            member.failed(error, "local detection goes on; trying again each second", began)
        except Exception:
            member.in_step = False  # changes may have been noted and not sent
            raise
        finally:
            for done in waiting:
                done.set()
        if member.down_since is not None:
            self._peers.do_without(time.monotonic() - member.down_since, self._clock())

    def _exchange(self, now: float) -> None:
        ledger, member = self._ledger, self.member
        # Before the snapshot, so that a run which ends after it signs off.
        listed, self._listed = self._listed, True
        looked_at, self._looked_at = self._looked_at, set()
        changes = self._changes(set(self._runs), [*looked_at, *self._peers.runs()])
        self._listed = listed = listed or bool(ledger.entries)
        owing = listed or member.has_incidents or member.down_since is not None
        due = now >= self._written + BEAT
        if not (changes or ledger.progress or ledger.groups or (owing and due)):
            return
        self._written = now
        member.card.unlisted = ledger.unlisted
        has_runs = bool(ledger.entries)
        receipt = member.write(changes, ledger.everything, ledger.progress, has_runs=has_runs)
        self._listed, self._latency = has_runs, time.monotonic() - now
        ledger.progress.clear()
        for body in receipt.mail:
            if request := Reader().read(body, Request):
                self._serve(request)
        self._peers.read(receipt.news, self._clock())
        if (watchdog := self._watchdog()) is not None:
            self.knots.check(watchdog)

    def _changes(self, open_runs: set[Run], urgent: list[Run]) -> dict[str, Change]:
        for _ in range(len(self._ended)):
            id, when = self._ended.popleft()
            self._ledger.note_progress(storable(id), when)
        return self._ledger.update(open_runs, urgent)

    def _serve(self, request: Request) -> None:
        if (watchdog := self._watchdog()) is None:
            return
        runs = [run for run in list(self._runs) if storable(run.id) == request.run_id]
        reply = Reply(self.member.id, bool(runs), [])
        with guarded(f"answering a request to {request.action}"):
            if request.action == "dump":
                reply.incidents = [watchdog.diagnose(run) for run in runs[:MAX_DUMPS]]
            elif runs:
                reply.found = watchdog.cancel(runs[0].id)
        self._store.post(request.reply_to, encode(reply))

    def _leave(self) -> None:
        try:
            changes = self._changes(set(), [])
            if changes or self._listed or self._ledger.progress or self.member.has_incidents:
                self.member.leave(changes, self._ledger.progress)
        except StoreError as error:
            self.member.failed(
                error, "it was not told that this process has ended", time.monotonic()
            )
        finally:
            self._listed = False
            self._store.close()
