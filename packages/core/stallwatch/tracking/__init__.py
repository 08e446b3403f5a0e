"""What is going on right now: the tree of open steps, their waits and their laps."""
