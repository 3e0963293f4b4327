"""From a store's parts to arrays.

A `Snapshot` is a store as one commit left it, `StoredEpisodes` are some of its episodes, and `View`
gives those their public methods. All values are read through one `FieldReader` per field.
"""
