"""Train large models on nodes joined by slow networks."""

from zpp_train._config import Config
from zpp_train._prepare import prepare

__all__ = ["Config", "prepare"]
