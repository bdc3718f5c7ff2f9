"""The DeepSpeed front end. `values`, `keys`, `reader` and `settings` import no torch."""
