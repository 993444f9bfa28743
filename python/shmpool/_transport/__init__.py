"""A batch to a message and back, and the channel that carries it."""
