"""Chat templates. `chat_template.py` is the way in."""
