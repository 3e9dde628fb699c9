"""Tokenization: from conversations and documents to token ids and loss masks."""
