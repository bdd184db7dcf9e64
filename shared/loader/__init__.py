"""Reads checkpoints: their files, their quantised formats, and lazy views of their weights."""
