"""All the arithmetic in plain torch: the definition that other back ends are tested against, and their fallback."""
