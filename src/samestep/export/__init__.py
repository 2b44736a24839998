"""Turning a checkpoint into a Hugging Face folder or a PEFT adapter."""
