"""Pickles of a `Config` that release 8f0e0be wrote name this module."""

from zpp_train._base.config import Config

__all__ = ["Config"]
