"""For each framework: the `source` of a port's model.py, and how to `save` its weights."""
