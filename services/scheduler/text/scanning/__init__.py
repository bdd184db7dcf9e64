"""Reads text that is still arriving, and holds back what may be the start of a marker."""
