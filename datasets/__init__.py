"""Built-in data, and readers for users' files."""
