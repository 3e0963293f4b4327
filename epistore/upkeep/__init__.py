"""Work on a store that exists: verify, merge, compact, clean, stage and add a field."""
