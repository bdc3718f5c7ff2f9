"""The names that settings can take. `zpp plan` needs them, and has no time to import torch."""

LAYOUTS = ("node", "world")
PRECISIONS = ("bf16", "fp16", "fp32", "tf32")
WIRE_BITS = {"int8": 8, "int4": 4}
WIRE_FORMATS = ("auto", "exact", *WIRE_BITS)
