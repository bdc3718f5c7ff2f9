"""Inside a node: what whole parameters (`_whole`) and sharded ones (`_fsdp`) have in common."""
