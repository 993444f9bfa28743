"""A DataLoader's path from its workers to its trainer."""
