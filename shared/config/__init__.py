"""Settings: one file for each group, `settings.py` to compose them, and `sources.py` to read them."""
