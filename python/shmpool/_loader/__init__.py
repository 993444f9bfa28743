"""A DataLoader's path from its workers to its trainer."""

# Before any module of this package is half imported, since torch's entry point imports them.
import torch  # noqa: F401
