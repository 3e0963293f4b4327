"""Reading other people's datasets as episodes. Nothing here knows of stores.

`source.py` says what a format must offer, and `registry.py` lists the formats and detects which one
a source is in. The rest is in three layers, each built from those below it:

    formats/       one module or folder for each format
    conventions/   what arrays mean: which are the actions, and where an episode ends
    containers/    which arrays a kind of file holds, such as npz, HDF5 or CSV

Throughout, a `place` is the text that names a file and a position in it for messages. A `key` is an
array's name in the source, and a `name` is most often a field's in the store.
"""
