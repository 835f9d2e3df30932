"""The product: a model, its heads and a gate as one ONNX graph, with a tokenizer and a README."""
