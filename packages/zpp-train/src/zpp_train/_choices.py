"""The names that settings can take. `zpp plan` needs them, and has no time to import torch."""

LAYOUTS = ("node", "world")
PRECISIONS = ("bf16", "fp16", "fp32", "tf32")
WIRE_BITS = {"int8": 8, "int4": 4, "rot3": 3, "rot2": 2, "rot1": 1}
NODE_ONLY_FORMATS = ("rot3", "rot2", "rot1")
WIRE_FORMATS = ("auto", "exact", *WIRE_BITS)
