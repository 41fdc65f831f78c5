"""ONNX export, quantisation and verification."""
