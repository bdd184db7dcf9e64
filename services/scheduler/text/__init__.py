"""The text pipeline: `input_processor.py` turns a request into tokens, and `output/` turns tokens into events."""
