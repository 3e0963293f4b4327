"""One module per format, named after it, with `build(folder) -> list[Expected]`."""
