"""Reads and writes Hugging Face checkpoints: their configs, their weights and their tokenizers."""
