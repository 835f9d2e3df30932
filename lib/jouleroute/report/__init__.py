"""A run's findings, and the report that words them."""
