"""Gets incidents to people: one small plugin for each channel."""
