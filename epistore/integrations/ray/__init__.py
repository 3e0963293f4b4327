"""Stores and their windows as a `ray.data.Dataset`."""
