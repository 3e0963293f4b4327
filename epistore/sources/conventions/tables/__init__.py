"""Any table of steps, in any container: its episodes, and the role of each array."""
