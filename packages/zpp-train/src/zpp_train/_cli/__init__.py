"""The `zpp` command."""
