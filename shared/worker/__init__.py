"""What the edge and the cloud both run: loading, warm-up, heartbeats and the connection to each site."""
