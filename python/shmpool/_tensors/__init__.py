"""All that sharing needs of torch. The layers below this one do not import it."""

import torch  # noqa: F401  # before its entry point can meet one of these modules half imported
