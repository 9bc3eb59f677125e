"""Terminal and HTML rendering."""
