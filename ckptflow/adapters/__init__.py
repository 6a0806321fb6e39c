"""Reads a LoRA adapter that peft saved, and merges it into its base model."""
