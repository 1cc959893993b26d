"""Reads a graph from a recorded run of operators. MXNet and ONNX models are both such runs."""
