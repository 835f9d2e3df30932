"""The method: load a model through transformers, and run it a layer at a time on packed tokens."""
