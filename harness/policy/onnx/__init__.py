"""Builds a policy's network as an ONNX graph, for fast acting and for export."""
