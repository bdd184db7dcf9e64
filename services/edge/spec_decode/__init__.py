"""The proposers of speculative decoding."""
