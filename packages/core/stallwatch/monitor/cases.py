"""Which of the detectors' findings the monitor reports, and when."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.diagnosis.incidents import diagnose
from stallwatch.engine.cases import Cases
from stallwatch.monitor import reports
from stallwatch.store.base import LEASE, Store, StoreError
from stallwatch.store.records import Card, Reader, Reply, Request, encode
from stallwatch.store.remote_runs import Source, Suspicion, copy_of

RECOVERY_FIRST = 2.0  # a process that recovers from a deadlock reports it too, within this time
ASK_AT_ONCE = 50  # findings in one look for which stacks are asked for


class ConfirmedCases:
    """Takes findings on remote runs. One opens a case only once its processes bear it out."""

    def __init__(self, cases: Cases, store: Store, me: str) -> None:
        self._cases = cases
        self._store, self._me = store, me
        self.suspicions: dict[str, Suspicion] = {}
        self._findings: list[tuple[Finding, Scene]] = []

    def take(self, finding: Finding, scene: Scene) -> None:
        self._findings.append((finding, scene))

    def settle(self, now: float) -> None:
        """After a look, and apart from it, since this talks to the store."""
        findings, self._findings = self._findings, []
        try:
            self._judge(findings, now)
        except StoreError:
            for finding, _ in findings:
                if finding.run is not None:
                    finding.run.look_by(now)
            raise
        self.suspicions = {k: s for k, s in self.suspicions.items() if now < s.last_seen + LEASE}

    def _judge(self, findings: list[tuple[Finding, Scene]], now: float) -> None:
        asked = 0
        cards = cache(self._cards)
        for finding, scene in findings:
            if finding.run is None:
                continue
            copy = copy_of(finding.run)
            sources = copy.sources(finding.steps or [finding.run])
            if finding.kind == "deadlock" and len(sources) == 1:
                continue  # that process has seen it first
            finding.run.look_by(now)
            key = copy.identity(finding, scene.now)
            if (suspicion := self.suspicions.get(key)) is None:
                suspicion = self.suspicions[key] = Suspicion(
                    {id: cards().get(id, s.card) for id, s in sources.items()}, now
                )
                if (asked := asked + 1) <= ASK_AT_ONCE:
                    self._ask(key, finding.run.id, sources)
            suspicion.last_seen = now
            recovers = finding.kind == "deadlock" and any(s.card.recovers for s in sources.values())
            if suspicion.confirmed(sources) and now >= suspicion.since + recovers * RECOVERY_FIRST:
                self._open(key, finding, sources, scene)

    def _cards(self) -> dict[str, Card]:
        """Read anew, since those in the cache are older than its records."""
        leases, reader = self._store.leases(), Reader()
        return {id: card for id, lease in leases.items() if (card := reader.read(lease.card, Card))}

    def _ask(self, key: str, run_id: str, sources: dict[str, Source]) -> None:
        """The answers come in while the finding is being confirmed."""
        for process in sources:
            self._store.post(process, encode(Request("dump", run_id, f"{self._me}-{key}")))

    def _open(self, key: str, finding: Finding, sources: dict[str, Source], scene: Scene) -> None:
        mail = self._store.collect(f"{self._me}-{key}")
        replies = [reply for body in mail if (reply := Reader().read(body, Reply))]
        del self.suspicions[key]
        run = finding.run
        assert run is not None
        advice = f"see `stallwatch dump {run.id}`, and stop it with `stallwatch cancel {run.id}`"
        if finding.kind == "deadlock":
            advice = "let one of these steps go first without waiting, or give its wait a timeout"
        culprits = finding.culprits or reports.culprits(finding, scene, replies)
        finding = replace(finding, culprits=culprits, advice=finding.advice or advice)
        pid = next(iter(sources.values())).card.pid
        self._cases.open_with(replace(diagnose(finding, scene), id=key, pid=pid), finding)
