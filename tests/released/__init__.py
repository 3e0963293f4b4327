"""What release 0.1 (commit ed0a2ae) left on its users' disks. No later release may void it.

`make.py` wrote the data files here while that commit was checked out. They are never rewritten.
"""
