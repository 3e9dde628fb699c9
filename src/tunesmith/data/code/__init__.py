"""Source code as training data: trees, secrets and fill-in-the-middle."""
