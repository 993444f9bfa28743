"""Naming the cause of a failure. Nothing here claims more than its evidence shows."""
