"""The front end for `transformers.Trainer`."""

import importlib.util

from zpp_train._hf.tensor_files import HF_EXTRA

for _name in ("transformers", "accelerate"):
    if importlib.util.find_spec(_name) is None:
        raise ImportError(f"zpp_train.Trainer needs {_name}; {HF_EXTRA}")
