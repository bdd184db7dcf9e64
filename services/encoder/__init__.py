"""The encoder service: it runs the small models that read text and images on the premises."""
