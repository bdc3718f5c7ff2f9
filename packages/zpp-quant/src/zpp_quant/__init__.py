"""Block quantization that keeps a tensor's shape, and collectives that send it."""

from zpp_quant._collectives import all_gather, all_reduce, reduce_scatter
from zpp_quant._ddp import register_ddp_hook
from zpp_quant._hops import Handle
from zpp_quant._quantize import quantize
from zpp_quant._tensor import QuantizedTensor

__all__ = [
    "Handle",
    "QuantizedTensor",
    "all_gather",
    "all_reduce",
    "quantize",
    "reduce_scatter",
    "register_ddp_hook",
]
