"""Fused ops behind one interface (ops.py), with a torch reference and a native CPU back end."""
