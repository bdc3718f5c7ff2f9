"""Stages 0, 1 and 2, in which every rank keeps whole, plain parameters."""
