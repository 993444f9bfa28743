"""`SharedList` and `SharedDict`, whose pickled items every process reads from one file."""
