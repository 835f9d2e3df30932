"""The product: the Router, which answers texts, and is saved, exported and audited."""
