"""The names that settings can take. `zpp plan` needs them, and has no time to import torch."""

from collections.abc import Mapping

LAYOUTS = ("node", "world")
PRECISIONS = ("bf16", "fp16", "fp32", "tf32")
WIRE_BITS = {"int8": 8, "int4": 4, "rot3": 3, "rot2": 2, "rot1": 1}
WIRE_FORMATS = ("auto", "exact", *WIRE_BITS)


def check_formats(settings: Mapping[str, object]) -> None:
    """Refuse settings that `world` does not support. `settings` are arguments of `Config`."""
    if settings.get("layout") == "world" and (steps := settings.get("local_steps")) is not None:
        raise ValueError(
            f"local_steps is {steps!r}, which only layout='node' supports: in 'world' a node has "
            f"only a part of the model, so it cannot train alone"
        )
    for name in ("weights", "gradients"):
        if settings.get("layout") == "world" and str(settings.get(name)).startswith("rot"):
            raise ValueError(
                f"{name} is {settings[name]!r}, which only layout='node' supports; 'world' takes "
                f"'int8', 'int4' or 'exact'"
            )
