"""`SharedList`: a read-only list whose pickled items every process reads from one file."""
