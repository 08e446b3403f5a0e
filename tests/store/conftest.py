import time
from contextlib import closing

import pytest

from stallwatch.monitor.monitor import Monitor
from stallwatch.store import publisher
from stallwatch.store.plugin import SharedState
from stallwatch.store.urls import open_store
from support import Clock, Watched
from support.stores import fleet, place  # noqa: F401


@pytest.fixture
def store(place):  # noqa: F811
    with closing(open_store(place.url)) as opened:
        yield opened


class Worker(Watched):
    """Stands for a process. It has a clock of its own, and publishes when it is told to."""

    def __init__(self, url, now, **options):
        super().__init__(store=url, clock=Clock(), **options)
        self.clock.now = now
        self.engine.start()
        [plugin] = [
            p for p in self.engine.plugins.manager.get_plugins() if isinstance(p, SharedState)
        ]
        self.publisher = plugin.publisher
        self.engine.on_release = self.publisher.note_end

    def publish_now(self):
        self.flush()
        self.publisher.round()


class World:
    """Workers and monitors on one store, in one thread and in simulated time."""

    def __init__(self, url):
        self.url, self.workers, self.monitors = url, [], []

    def worker(self, **options):
        self.workers.append(Worker(self.url, 1e6 * (len(self.workers) + 1), **options))
        return self.workers[-1]

    def monitor(self, **options):
        events = []
        monitor = Monitor(self.url, on_incident=events.append, **options)
        monitor.having = lambda status: (
            monitor.engine.flush(10) and [e for e in events if e.status == status]
        )
        self.monitors.append(monitor)
        return monitor

    def advance(self, seconds, each=lambda: None, *, silent=()):
        for _ in range(round(seconds / 0.25)):
            each()
            for worker in self.workers:
                if worker not in silent:
                    worker.advance(0.25, tick=0.25)
            for worker in self.workers:
                if worker not in silent:
                    worker.publish_now()
            for monitor in self.monitors:
                monitor.poll(0.25)


@pytest.fixture
def world(place, monkeypatch):  # noqa: F811
    monkeypatch.setattr(publisher, "BEAT", 0.0)
    made = World(place.url)
    yield made
    for each in (*made.workers, *made.monitors):
        each.close()


@pytest.fixture
def lapse(monkeypatch):
    """Let every lease that is not renewed next run out, without waiting for a real one."""

    def shorten():
        monkeypatch.setattr("stallwatch.store.cache.LEASE", 0.5)
        monkeypatch.setattr("stallwatch.store.peers.LEASE", 0.5)
        time.sleep(0.55)

    return shorten
