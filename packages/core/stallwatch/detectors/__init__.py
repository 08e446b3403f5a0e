"""Detectors: plugins that take the live steps and the time, and return findings."""
