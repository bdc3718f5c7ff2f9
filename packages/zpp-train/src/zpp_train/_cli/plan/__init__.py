"""`zpp plan`. It imports no torch."""
