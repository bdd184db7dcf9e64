"""Structured output: the grammar that a request asks for, and the check of what no grammar can hold."""
