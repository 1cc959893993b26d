"""The built-in experiments, as TOML files of the kind that users write."""
