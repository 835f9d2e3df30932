"""Measuring: the rows and model of a run, the contenders, and the timing loop."""
