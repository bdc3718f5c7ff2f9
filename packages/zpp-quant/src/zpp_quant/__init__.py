"""Block quantization that keeps a tensor's shape."""

from zpp_quant._quantize import quantize
from zpp_quant._tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "quantize"]
