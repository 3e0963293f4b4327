"""From episodes to committed parts: the Writer, ingest, and the upkeep of a store."""
