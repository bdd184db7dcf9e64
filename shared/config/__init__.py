"""Settings, read once from flags, environment variables and a TOML file."""
