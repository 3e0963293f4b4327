"""Other people's formats, one file each. A source knows nothing of the store or of another source.

`source` says what a format must offer and `registry` lists them. `files` finds and opens what
the user pointed at; `parsing` holds what several formats share.
"""
