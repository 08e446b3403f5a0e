"""Every use of the interpreter's private parts, and every process-wide patch."""
