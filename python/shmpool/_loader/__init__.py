"""A DataLoader's path from its workers to its trainer."""

import torch  # noqa: F401  # before its entry point can meet one of these modules half imported
