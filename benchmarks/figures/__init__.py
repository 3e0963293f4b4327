"""The tables of docs/figures.md, in which epistore stands beside its peers."""
