"""The public functions. They join the writing side to the reading side."""
