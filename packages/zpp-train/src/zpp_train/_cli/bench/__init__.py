"""`zpp bench`."""
