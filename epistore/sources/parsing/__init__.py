"""Containers and conventions that the formats are built from."""
