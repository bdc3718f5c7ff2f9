"""`zpp train`."""
