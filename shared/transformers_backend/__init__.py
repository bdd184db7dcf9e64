"""Serves a decoder that has no file in `models/`: transformers' own layers run around our paged attention."""
