"""What the names and files of Hugging Face's transformers and PEFT mean."""
