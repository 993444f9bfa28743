"""Connects the diagnostics to a loader, through the interface in ``_loader/watchers.py``."""

import torch  # noqa: F401  # before its entry point can meet one of these modules half imported
