"""From documents to lessons that make their facts stick."""
