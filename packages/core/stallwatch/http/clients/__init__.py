"""One module for each HTTP library. Each translates its library for `sending.py`, which decides."""
