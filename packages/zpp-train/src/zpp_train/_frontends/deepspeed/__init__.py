"""The front end for scripts written for DeepSpeed."""
