"""What the gateway keeps in the job store: objects, and the files that are made of them."""
