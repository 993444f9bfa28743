"""Who uses how much memory."""
