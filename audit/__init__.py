"""`midspan audit`: what a curious cloud can read from the hidden states of a text."""
