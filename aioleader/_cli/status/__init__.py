"""`aioleader status`: who holds which Lease, and who owns which shards."""
