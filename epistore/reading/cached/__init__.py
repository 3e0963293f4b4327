"""Reading a store on a server or a slow mount, through a cache on this node.

What is fetched and kept is an *excerpt*: some consecutive episodes of one column.
"""
