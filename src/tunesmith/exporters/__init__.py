"""Exports as PEFT adapters, transformers models and GGUF files, each checked before it is kept."""
