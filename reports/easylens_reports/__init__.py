"""Results as text, tables, images and HTML pages. Nothing here prints."""
