"""The product: read users' tables and lines, and write them back with their answers."""
