"""`aioleader demo`: a handover, a kill and a freeze among four processes."""
