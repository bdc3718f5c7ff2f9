"""The front end for `accelerate.Accelerator`."""

import importlib.util

from zpp_train._hf.tensor_files import HF_EXTRA

if importlib.util.find_spec("accelerate") is None:
    raise ImportError(f"zpp_train.Accelerator needs accelerate; {HF_EXTRA}")
