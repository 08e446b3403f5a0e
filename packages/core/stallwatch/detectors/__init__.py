"""Detectors: each takes a `Scene`, and yields findings and the next time to look."""
