"""Exit hangs: the main thread has ended, no run is open, and other threads hold the process."""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch.cpython.threads import holding_exit
from stallwatch.detectors.scene import Finding, Scene
from stallwatch.model.durations import spoken
from stallwatch.model.names import plain


class ExitHang:
    def __init__(self) -> None:
        self._reported = False

    def detect(self, scene: Scene) -> Iterator[Finding]:
        if scene.leaving_since is None or self._reported:
            return
        ended, quiet_since = scene.leaving_since
        if scene.now < quiet_since + scene.settings.stall_after or not (holding := holding_exit()):
            return
        self._reported = True
        names = ", ".join(f'"{plain(thread.name)}"' for thread in holding[:3])
        yield Finding(
            kind="exit_hang",
            run=None,
            summary=f"Exit hang: the program ended {spoken(scene.now - ended)} ago, "
            f"but the process is held by the thread{'s' * (len(holding) > 1)} {names}",
            threads=holding,
            quiet_for=scene.now - ended,
            over=lambda: not holding_exit(),
        )
