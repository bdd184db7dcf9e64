"""What services and clients have in common."""
