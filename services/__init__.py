"""The processes of a cluster. None imports another."""
