"""The asyncio side of an election: it runs the state machine, and starts and stops leader work."""
