"""Settings, errors, the log, this process's state, its pools, and patching."""

from . import shortages  # noqa: F401  (the extension needs it to raise a shortage)
