"""Reads callers' JSON Schemas, and validates answers against them."""
