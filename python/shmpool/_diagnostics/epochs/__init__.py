"""Where an epoch's time went, and what to change."""
