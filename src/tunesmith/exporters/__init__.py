"""Writers for adapters, Hugging Face models and GGUF files, and their read-back."""
