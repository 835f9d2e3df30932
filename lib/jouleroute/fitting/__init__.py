"""The product: from rows, a model and a recipe to a certified router."""
