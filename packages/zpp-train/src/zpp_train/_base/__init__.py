"""`Config`, and what every other folder needs to know about torch's tensors and modules."""
