"""Turns sampled tokens into events, through a list of filters. `factory.py` chooses the list for a request."""
