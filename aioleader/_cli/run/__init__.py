"""`aioleader run`: a command that runs only while this process leads."""
