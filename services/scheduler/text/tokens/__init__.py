"""The tokenizer, in both directions."""
