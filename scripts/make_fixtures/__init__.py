"""Writes `fixtures/` with other implementations, never with microscale itself."""
