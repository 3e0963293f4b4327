"""DynaMo's and DINO-WM's folders: padded tensors of all episodes, and a frames file for each."""
