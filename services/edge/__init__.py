"""The edge: embedding, the first and last layers, logits and sampling."""
