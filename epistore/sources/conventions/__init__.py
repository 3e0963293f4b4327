"""What arrays mean: where an episode ends, and which array is its actions."""
