"""ONNX files, as a source for `port` and `compare`. ONNX Runtime runs them."""

from . import reader

__all__ = ["reader"]
