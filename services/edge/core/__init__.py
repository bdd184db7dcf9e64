"""Continuous batching: which rows run next, and in which stage. State machines with no I/O."""
