"""One module or folder per format. No format imports another."""
