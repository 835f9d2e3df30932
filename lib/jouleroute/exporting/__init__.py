"""A router as one ONNX graph, and the folder that holds it."""
