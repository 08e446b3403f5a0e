"""State shared between processes.

steps -> local_records -> publisher -> store (SQLite or Redis) -> cache -> monitor, top
                             ^-- peers of shared runs, and requests --'
"""
