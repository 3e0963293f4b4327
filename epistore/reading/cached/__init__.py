"""Reading a store on a server or a slow mount, through a cache on this node.

An entry of the cache holds the bytes of one excerpt, just as they lie in the column's file.
"""
