"""The method: gates, certificates and statistics, on plain arrays."""
