"""Which layers and weights each site and each rank holds, and the memory that takes."""
