"""Exit hangs: the main thread has ended, no run is open, and other threads hold the process."""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.engine.hooks import hookimpl
from stallwatch.engine.process import process
from stallwatch.model.durations import spoken
from stallwatch.model.incident import plain
from stallwatch.recovery.threads import holding_exit


class ExitHang:
    def __init__(self) -> None:
        self._reported = False

    @hookimpl
    def stallwatch_detect(self, scene: Scene) -> Iterator[Finding]:
        ended, watchdog = process.main_ended, scene.watchdog
        if ended is None or self._reported or watchdog is not process.latest or watchdog.runs:
            return
        since = max(ended, watchdog.last_progress)
        holding = holding_exit()
        # In a server, runs start on the threads that are left.
        serving = process.serving or any(thread in process.hosts for thread in holding)
        if scene.now < since + scene.settings.stall_after or serving or not holding:
            return
        from stallwatch.diagnosis.culprits import thread_culprit

        self._reported = True
        names = ", ".join(f'"{plain(thread.name)}"' for thread in holding[:3])
        yield Finding(
            kind="exit_hang",
            run=None,
            summary=f"Exit hang: the program ended {spoken(scene.now - ended)} ago, "
            f"but the process is held by the thread{'s' * (len(holding) > 1)} {names}",
            culprits=[thread_culprit(thread, scene) for thread in holding],
            quiet_for=scene.now - ended,
            advice="stop the thread before main returns, or start it with daemon=True",
            over=lambda: not holding_exit(),
        )
