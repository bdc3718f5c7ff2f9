"""Checks of a model before it is prepared, and of what is done to it afterwards."""
