"""The checks that an adapter trains and predicts as the spec says. docs/parity.md explains the method."""
