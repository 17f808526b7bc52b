"""`Election` and `leader()`, and what only an election adds to the runtime."""
