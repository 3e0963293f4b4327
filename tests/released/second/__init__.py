"""What release 0.2 (commit 01addc8) left on its users' disks. No later release may void it.

`make.py` wrote the data files here while that commit was checked out. They are never rewritten.
"""
