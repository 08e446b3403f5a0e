"""State shared between processes.

live steps -> ledger -> publisher -> store (SQLite or Redis) -> picture -> monitor, top
                            ^-- peers of shared runs, and requests --'
"""
