"""`zpp doctor`: what is installed, whether the ranks connect, and whether they train right."""
