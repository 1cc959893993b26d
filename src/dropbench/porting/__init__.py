"""Port and compare trained models. A framework's reader turns a model into a `Portable`; the rest is shared."""
