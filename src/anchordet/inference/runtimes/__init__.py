"""Engines that run a checkpoint or an ONNX file. Only `torch_engine` imports torch."""
