"""Copying a store from a bucket or a shared file system to a node's own disk."""
