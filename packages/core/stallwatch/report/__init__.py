"""Turns an incident log into something to read: text, or one HTML page."""
