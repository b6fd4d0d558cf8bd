"""Running an artifact."""
