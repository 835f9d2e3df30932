"""The method: rows of texts, and splits of them that keep related rows together."""
