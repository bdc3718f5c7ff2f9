"""Checkpoints: each rank writes flat ranges of whole tensors, and any job reads those it needs."""
