"""This machine: its cores and memory, its threads and child processes, its folders and its text files."""
