"""Shows the open runs to the detectors, keeps the open incidents, and delivers them."""
