"""Dataset formats: from the fields of a row to a conversation or a document."""
