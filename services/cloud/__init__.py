"""The cloud: the middle layers and their KV, nothing else."""
