"""The method: cached features, the heads that are fitted on them, and training a model to exit."""
