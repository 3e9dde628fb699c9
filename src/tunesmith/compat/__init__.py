"""Other tools' configs, as ours."""
