"""The request queue and the KV blocks. State machines with no I/O."""
