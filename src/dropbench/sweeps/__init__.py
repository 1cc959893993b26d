"""Whether dropout helps on a user's data."""
