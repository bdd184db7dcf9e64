"""Runs a worker's stages on one device, with their KV cache."""
