"""Says, once for a whole launch, that nothing was watched, and why.

The processes of a launch share a temporary file, which `STALLWATCH_LAUNCH` names. Each adds a line
for what it learns, and the first that starts a run removes the file. Whoever removes it at the end
of the launch gives the verdict: the launched process itself if it can, else `outlive`'s observer.
Helper processes only write, so they make no noise.

This runs inside the program's imports, where a file operation may raise anything (as it does on the
loop of `langgraph dev`), so every error is dropped.
"""

from __future__ import annotations

import os
import sys

VARIABLE = "STALLWATCH_LAUNCH"  # "pid:path"
PYTHON, IMPORTED, SAID, WATCHED = "python", "imported", "said", "watched"
MAX_SIZE = 64_000  # bytes, or about 5,000 processes; later ones are not listed
POLL = 0.05


class Record:
    def __init__(self, pid: int, path: str) -> None:
        self.pid, self.path = pid, path

    @classmethod
    def inherited(cls) -> Record:
        """That of the launch which this process is part of. With none, one that has no file."""
        pid, _, path = os.environ.get(VARIABLE, "").partition(":")
        return cls(int(pid), path) if pid.isdecimal() else cls(0, "")

    @classmethod
    def begin(cls) -> Record:
        cls.inherited().watched()  # a launch inside another speaks for both
        # As `tempfile` would choose, which takes as long to import as Python takes to start.
        for folder in filter(None, [*map(os.environ.get, ("TMPDIR", "TEMP")), "/tmp", "/dev/shm"]):
            path = os.path.abspath(os.path.join(folder, f"stallwatch-{os.urandom(12).hex()}"))
            try:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            except OSError:
                continue
            if os.name == "posix" and os.geteuid() == 0:
                os.chmod(path, 0o666)  # a server's workers may run as another user
            os.environ[VARIABLE] = f"{os.getpid()}:{path}"
            return cls(os.getpid(), path)
        os.environ.pop(VARIABLE, None)
        return cls(0, "")

    def add(self, fact: str, name: str = "") -> bool:
        """Note a fact. False if some process has noted it before."""
        if [fact, name] in self._facts():
            return False
        try:
            with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(f"{fact} {name}\n".encode())
        except Exception:
            pass  # the launch has nothing left to say
        return True

    def add_process(self) -> None:
        try:
            if os.path.getsize(self.path) < MAX_SIZE:
                self.add(PYTHON, str(os.getpid()))
        except Exception:
            return

    def watched(self) -> None:
        self.add(WATCHED)  # for a worker that may not remove the file
        self.remove()

    def remove(self) -> bool:
        try:
            os.unlink(self.path)
        except Exception:
            return False
        return True

    def conclude(self) -> None:
        facts = self._facts()
        kinds = {fact[0] for fact in facts}
        if not self.remove() or kinds & {WATCHED, SAID}:
            return
        imported = sorted({fact[-1] for fact in facts if fact[0] == IMPORTED})
        if imported:
            reason = f"the program imported {' and '.join(imported)} but started no run"
        elif PYTHON in kinds:
            reason = "the program imported no framework that stallwatch has an adapter for"
        else:
            reason = "the command started no Python process that has stallwatch"
        say(
            f"nothing was watched: {reason}. If the agents run in another environment than "
            f"{sys.prefix}, install stallwatch there too."
        )

    def outlive(self) -> None:
        """Leave a process behind that concludes once this one, about to `exec`, has ended.

        A launcher that stayed as the parent would have to pass signals on, and a signal to the
        whole group would then arrive twice. The observer is nobody's child and gets no signals. It
        leaves as soon as something is watched.
        """
        if self.pid <= 1:  # no file; or the first process of a container, which nothing outlives
            return
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                os.closerange(0, 2)
                os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 65536))
                try:
                    self._wait_for_the_end()
                finally:
                    self.conclude()
        finally:
            os._exit(0)

    def _wait_for_the_end(self) -> None:
        import time

        import psutil

        def lives(pid: int) -> bool:
            try:
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            except psutil.Error:
                return False

        while lives(self.pid):
            if not os.path.exists(self.path) or [WATCHED, ""] in self._facts():
                return
            time.sleep(POLL)
        time.sleep(POLL)  # for a process that has just been forked to list itself
        if any(lives(int(fact[-1])) for fact in self._facts() if fact[0] == PYTHON):
            self.remove()  # the program goes on as a daemon, so it is too early to say

    def _facts(self) -> list[list[str]]:
        try:
            with open(self.path, "rb") as file:
                lines = file.read(2 * MAX_SIZE).decode(errors="replace").splitlines()
        except Exception:
            return []
        return [line.split(" ", 1) for line in lines if line.isprintable()]


def say(message: str) -> None:
    """On the real stderr. The program's logging may not be set up yet, or be shut down."""
    try:
        os.write(2, f"stallwatch: {message}\n".encode(errors="replace"))
    except Exception:
        return
