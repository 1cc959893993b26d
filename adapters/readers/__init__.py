"""For each framework: `read` a saved model, or `wrap` a live one of a type in `MODELS`."""
