"""The processes that are measured. Each prints what it does, with `time.monotonic()`."""
