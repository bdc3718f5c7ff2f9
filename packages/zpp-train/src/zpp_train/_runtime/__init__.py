"""`prepare`, and the training step."""
