"""Every use of a private name of torch or multiprocessing. `fit` checks for them."""
