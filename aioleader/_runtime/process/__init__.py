"""What a process has only one of: the watchdog thread, the exit timer and the SIGTERM handler."""
