"""Importing other tools' configs as tunesmith configs."""
