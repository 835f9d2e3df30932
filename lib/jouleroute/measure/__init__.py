"""The study: build a run's contenders, and time them."""
