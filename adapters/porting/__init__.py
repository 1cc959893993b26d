"""For each framework: `read` a file or `wrap` a live model of a type in `MODELS`; write a port's `source` and `save` it."""
