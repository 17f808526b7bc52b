"""The asyncio side of an election: the driver, the term and its work, and the guards."""
