"""One module for each kind of server, on top of its fsspec file system.

fsspec's own file objects are not used for reading: they take a short answer for the end of a file,
and mostly do not notice a file that changes between two requests.
"""
