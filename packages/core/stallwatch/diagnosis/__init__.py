"""Turns a finding into an incident that says who is stuck, on what, and at which line."""
