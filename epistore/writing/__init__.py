"""Putting episodes into a store: the Writer, encoding, the lock and the atomic commit."""
