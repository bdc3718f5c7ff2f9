"""Nodes that leave and join a job with local steps."""
