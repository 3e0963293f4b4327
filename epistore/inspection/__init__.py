"""Seeing what a store or a source holds: its description, its faults, and pictures of it."""
