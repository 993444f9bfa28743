"""`share` and `once_per_node`, which give all the processes of a machine one copy of a dataset."""

import torch  # noqa: F401  # before its entry point can meet one of these modules half imported
