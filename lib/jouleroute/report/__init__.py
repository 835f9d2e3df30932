"""The study: a run's findings, in words, tables and figures."""
