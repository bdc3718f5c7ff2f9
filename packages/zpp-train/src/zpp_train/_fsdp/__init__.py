"""Stage 3, in which FSDP2 gathers and frees the parameters. Only this folder trains with it."""
