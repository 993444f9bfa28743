"""Naming the cause of a failure or a slow epoch. Nothing here claims more than its evidence shows."""
