"""This machine: its cores and memory, its threads and child processes, and its text files."""
