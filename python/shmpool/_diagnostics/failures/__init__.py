"""Why a worker has died or stalled, or is about to run out of memory."""
