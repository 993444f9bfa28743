"""How a worker gets its arguments and its dataset, under each start method."""

import torch  # noqa: F401  # before its entry point can meet one of these modules half imported
