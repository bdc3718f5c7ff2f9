"""Where release 8f0e0be had `TrainingArguments`."""
