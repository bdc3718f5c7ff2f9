"""`zpp plan`. Only a model on the meta device makes it import torch."""
