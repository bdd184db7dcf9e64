"""The workers' heartbeats, and recovery from their faults."""
