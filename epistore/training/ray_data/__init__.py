"""The Ray Data rim."""
