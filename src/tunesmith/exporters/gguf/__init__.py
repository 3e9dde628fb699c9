"""GGUF files, for llama.cpp and Ollama. The `gguf` package is an extra."""
