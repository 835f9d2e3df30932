"""The router: its engines, its files, and certifying and auditing it."""
