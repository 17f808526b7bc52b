"""`aioleader demo`: a handover and a takeover among three processes."""
