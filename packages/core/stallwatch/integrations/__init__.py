"""Plugins for monitoring that a team already runs. Each needs its extra, and is off until given."""
