"""Bookkeeping for zpp: who is where, who owns what, and how many bytes that costs."""

from zpp_core._buckets import travels_exact
from zpp_core._memory import Memory, predict_memory
from zpp_core._partition import Bucket, Partition, Piece
from zpp_core._topology import Topology
from zpp_core._traffic import (
    Traffic,
    predict_node_traffic,
    predict_traffic,
    predict_world_traffic,
    predict_zero3_traffic,
)

__all__ = [
    "Bucket",
    "Memory",
    "Partition",
    "Piece",
    "Topology",
    "Traffic",
    "predict_memory",
    "predict_node_traffic",
    "predict_traffic",
    "predict_world_traffic",
    "predict_zero3_traffic",
    "travels_exact",
]
