"""Gets stallwatch into a program that has no line of ours in it.

`stallwatch.pth` calls `auto` in each Python process that has `STALLWATCH_AUTO` set. `run` checks
the settings, sets that variable and becomes the program. `record` says if nothing was watched.

This code runs before the program's first line, which may be gevent's `patch_all()`, and in helper
processes that never load a framework. So a module here imports, at its top, only what the
interpreter has loaded anyway. All else is imported at the point where it is known to be needed.
"""
