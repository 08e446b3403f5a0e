"""Watches from outside, through a store: what no process can report of itself."""
