"""Finding and reading files wherever they lie: on disk, in an archive or on a server."""
