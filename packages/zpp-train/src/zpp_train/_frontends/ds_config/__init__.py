"""DeepSpeed's ds_config.json. `values`, `keys`, `reader` and `settings` import no torch."""
