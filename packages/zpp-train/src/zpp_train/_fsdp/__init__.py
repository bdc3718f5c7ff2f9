"""Stage 3, in which FSDP2 gathers and frees the parameters. Nothing else imports FSDP2."""
