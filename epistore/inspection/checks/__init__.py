"""The checks. Each module takes what was read of some episodes, and gives findings."""
