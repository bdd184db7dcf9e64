"""Runs one worker as many ranks: tensor, pipeline, data, context and expert parallelism."""
