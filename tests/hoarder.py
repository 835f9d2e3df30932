"""A contender of known size, in a module that a fresh process can import at no cost."""


def hoard(size):
    """Hold `size` bytes while loading, and free them: only a peak would show them."""
    assert len(b"x" * size) == size
    return lambda texts: [(0, 1)] * len(texts)
