"""Reads what threads and asyncio tasks are blocked on.

Reading runs no code of the user's (no `repr`, property or `__eq__`) and copies no values.
"""
