"""`aioleader schedule`: trigger, pause, resume or cancel a schedule."""
