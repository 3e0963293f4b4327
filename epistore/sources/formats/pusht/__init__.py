"""DynaMo's and DINO-WM's folders: padded tensors of all episodes, and a frames file for each."""

from epistore.sources.formats.pusht.folder import PushT

__all__ = ["PushT"]
