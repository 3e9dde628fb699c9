"""Resolving a run: from what the user asked for to frozen settings, tokens and a memory plan."""
