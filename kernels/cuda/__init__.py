"""The back end for NVIDIA cards, in Triton."""
