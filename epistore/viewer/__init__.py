"""`epistore view`: a server on loopback, and in `page/` the page that it serves."""
