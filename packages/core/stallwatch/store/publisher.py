"""The thread that keeps one process in touch with the store. No step ever waits for it."""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Iterable
from math import inf

from stallwatch.cpython.processes import is_child
from stallwatch.engine.engine import Engine
from stallwatch.engine.health import health_of
from stallwatch.engine.workers import Occasion, Worker
from stallwatch.model.guard import guarded
from stallwatch.store.base import Change, Store, StoreError
from stallwatch.store.deadlocks import SharedDeadlocks
from stallwatch.store.limits import SharedHistory
from stallwatch.store.local_records import MAX_RUNS, LocalRecords
from stallwatch.store.member import Member
from stallwatch.store.peers import Peers
from stallwatch.store.records import Reader, Reply, Request, encode, storable
from stallwatch.tracking.steps import Run

TICK = 0.25
BEAT = 1.0  # between writes when nothing changes, and between tries when the store is down
SHARE_OF_CPU = 0.1  # past it, rounds get rarer, down to one in each BEAT
LAST_WORD = 1.0  # how long an exit waits for the store
SIGN_ON = 0.2  # how long a process's first run does
SIGN_OFF, SIGN_OFF_IN_CHILD = 0.05, 0.5  # and the end of its last open one
MAX_DUMPS = 20  # runs of one id, in one reply


class Publisher:
    def __init__(self, store: Store, engine: Engine) -> None:
        self.member = Member(store, engine)
        self._store, self._clock, self._runs = store, engine.clock, engine.runs
        self._engine = weakref.ref(engine)  # one that nobody uses takes the thread with it
        self._local = LocalRecords()
        self._peers = Peers(store, self.member.id, self._local)
        self.deadlocks = SharedDeadlocks(self.member, self._peers, self._local)
        learning = engine.learning
        self.history = SharedHistory(store, learning.history) if learning else None
        self._looked_at: set[Run] = set()
        self._ended: deque[tuple[str, float]] = deque(maxlen=MAX_RUNS)
        self._latency = 0.0  # of the last write
        self._listed = False  # whether the store may hold an open run of this process
        self._written = -inf
        self._worker: Worker | None = None

    def start(self, engine: Engine) -> None:
        self._worker = Worker("store", engine, self._work).start()

    def sign_on(self) -> None:
        """Waits for the first write, or a process that dies at once would never be missed."""
        self._await_round(SIGN_ON)

    def stop(self) -> None:
        if self._worker is None:  # a watchdog on a clock of its own has no threads
            self._leave()
        else:
            self._worker.call("stop", self._time_to_leave())

    def _time_to_leave(self) -> float:
        """Never none at all: a goodbye that isn't heard makes a clean exit a loss."""
        engine, slow = self._engine(), self._latency == inf
        if engine is None or self.member.down_since is not None or (slow and is_child()):
            return TICK
        return max(min(LAST_WORD, engine.time_to_close), TICK)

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
        if self._worker is not None and not self._worker.call("flush", patience):
            self._latency = inf

    def _work(self, occasion: Occasion) -> float:
        if occasion == "stop":
            self._leave()
            return inf
        spent = time.thread_time()
        self.round()
        return min(max((time.thread_time() - spent) / SHARE_OF_CPU, TICK), BEAT)

    def round(self) -> None:
        """Publish what has changed, and take in what the store has for this process."""
        member, began = self.member, time.monotonic()
        try:
            if member.down_since is None or began >= self._written + BEAT:
                if self.history is not None:
                    self.history.exchange()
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
        if member.down_since is not None:
            self._peers.do_without(time.monotonic() - member.down_since, self._clock())

    def _exchange(self, now: float) -> None:
        local, member = self._local, self.member
        # Before the snapshot, so that a run which ends after it signs off.
        listed, self._listed = self._listed, True
        looked_at, self._looked_at = self._looked_at, set()
        changes = self._changes(set(self._runs), [*looked_at, *self._peers.runs()])
        self._listed = listed = listed or bool(local.entries)
        engine = self._engine()
        problems = health_of(engine).problems if engine else ()
        owing = listed or member.has_incidents or member.down_since is not None
        owing = owing or bool(problems or member.card.problems)
        due = now >= self._written + BEAT
        if not (changes or local.progress or local.groups or (owing and due)):
            return
        self._written = now
        member.card.unlisted, member.card.problems = local.unlisted, problems
        has_runs = bool(local.entries)
        receipt = member.write(changes, local.everything, local.progress, has_runs=has_runs)
        self._listed, self._latency = has_runs, time.monotonic() - now
        local.progress.clear()
        for body in receipt.mail:
            if request := Reader().read(body, Request):
                self._serve(request)
        self._peers.read(receipt.news, self._clock())
        if engine is not None:
            self.deadlocks.check(engine)

    def _changes(self, open_runs: set[Run], urgent: list[Run]) -> dict[str, Change]:
        for _ in range(len(self._ended)):
            id, when = self._ended.popleft()
            self._local.note_progress(storable(id), when)
        return self._local.update(open_runs, urgent)

    def _serve(self, request: Request) -> None:
        if (engine := self._engine()) is None:
            return
        runs = [run for run in list(self._runs) if storable(run.id) == request.run_id]
        reply = Reply(self.member.id, bool(runs), [])
        with guarded(f"answering a request to {request.action}"):
            if request.action == "dump":
                reply.incidents = [engine.dump(run) for run in runs[:MAX_DUMPS]]
            elif runs:
                reply.found = engine.cancel(runs[0].id)
        self._store.post(request.reply_to, encode(reply))

    def _leave(self) -> None:
        try:
            changes = self._changes(set(), [])
            if changes or self._listed or self._local.progress or self.member.has_incidents:
                self.member.leave(changes, self._local.progress)
            if self.history is not None:
                self.history.exchange(leaving=True)
        except StoreError as error:
            self.member.failed(
                error, "it was not told that this process has ended", time.monotonic()
            )
        finally:
            self._listed = False
            self._store.close()
