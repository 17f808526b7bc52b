"""What elections and shards offer on top of the runtime. Each feature is written once."""
