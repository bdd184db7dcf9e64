"""The `midspan` command and the local launcher."""
