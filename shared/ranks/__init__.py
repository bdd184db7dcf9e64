"""One worker as many processes: a leader decides, and every rank runs its share."""
