"""Connects the diagnostics to a loader, through the interface in ``_loader/watchers.py``."""

# Before any module of this package is half imported, since torch's entry point imports them.
import torch  # noqa: F401
