"""Which samples come when, which rows each holds, and their values. Needs only NumPy."""
