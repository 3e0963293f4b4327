"""The bytes of a store, as docs/format.md specifies them. Writer and reader meet only here."""
