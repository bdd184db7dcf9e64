"""How model families write reasoning and tool calls. `registry.py` finds the files in the two folders."""
