"""Watching a user's own training script: what it does, whether that is sound, and how two scripts differ."""
