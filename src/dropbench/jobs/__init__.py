"""What a worker does with its adapter."""
