"""Telling an embedded image from a path."""

from tunesmith.vision.decoding import is_embedded as is_embedded
