"""Each request from its admission to its last reply."""
