"""The protocol as pure values and functions: no I/O, clock, randomness or logging."""
