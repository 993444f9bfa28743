"""How a worker gets its arguments and its dataset, under each start method."""

# Before any module of this package is half imported, since torch's entry point imports them.
import torch  # noqa: F401
