"""Recovery: stop the stuck step where it stands, then retry it, replace its result or abort.

Read `stops` first: it holds the states and the rules. `plans` chooses a stop for a finding, and
`stopper` carries it out, through `threads`, `tasks` and, as a last resort, `abandoning`.
`effects` and `keeping` see to it that no finished tool runs again.
"""
