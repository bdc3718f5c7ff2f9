"""What crosses between nodes. Each layout has one file, behind the protocol in `layout.py`."""
