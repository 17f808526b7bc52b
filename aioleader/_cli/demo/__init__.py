"""`aioleader demo`: an election or shards among four processes."""
