"""Recovery: stop the stuck step where it stands, then retry it, replace its result or abort.

`policy` says what the user wants, `plans` turns that into `orders`, `stopping` carries them out
from the watchdog thread, and the step's own thread takes it from there.
"""
