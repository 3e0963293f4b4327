"""A store as other projects take it, with one folder for each."""
