"""Predicts how long a step takes in each stage and on the link."""
