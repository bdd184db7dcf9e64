"""The Python clients of the job API."""
