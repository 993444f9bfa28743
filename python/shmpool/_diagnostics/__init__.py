"""Naming the cause of a failure or a slow epoch. Nothing claims more than its evidence shows."""
