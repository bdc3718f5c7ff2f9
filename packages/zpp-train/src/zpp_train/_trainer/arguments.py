"""A training_args.bin that release 8f0e0be wrote is a pickle that names this module."""

from zpp_train._frontends.trainer.arguments import TrainingArguments

__all__ = ["TrainingArguments"]
