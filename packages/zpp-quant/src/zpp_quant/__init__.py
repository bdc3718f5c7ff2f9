"""Block quantization that keeps a tensor's shape, and collectives and layers that use it."""

from zpp_quant._collectives import all_gather, all_reduce, reduce_scatter
from zpp_quant._ddp import register_ddp_hook
from zpp_quant._frozen import FrozenLayer, dequantize_frozen, quantize_frozen
from zpp_quant._hops import Handle
from zpp_quant._quantize import quantize
from zpp_quant._tensor import QuantizedTensor

__all__ = [
    "FrozenLayer",
    "Handle",
    "QuantizedTensor",
    "all_gather",
    "all_reduce",
    "dequantize_frozen",
    "quantize",
    "quantize_frozen",
    "reduce_scatter",
    "register_ddp_hook",
]
