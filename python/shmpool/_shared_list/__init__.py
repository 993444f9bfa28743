"""`SharedList` and `SharedDict`, whose pickled items every process reads from one file."""

import torch  # noqa: F401  # before its entry point can meet one of these modules half imported
