"""A parent that has imported torch, and children that pass it arrays and have not."""

import concurrent.futures
import multiprocessing
import sys

import numpy as np


def double(array):
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_pooled = type(owner).__name__ == "Block"
    return 2 * array, is_pooled, "torch" in sys.modules


if __name__ == "__main__":
    import torch  # noqa: F401

    context, array = multiprocessing.get_context(sys.argv[1]), np.arange(1 << 18)
    with context.Pool(1) as pool, concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        answers = pool.apply(double, (array,)), executor.submit(double, array).result()
    for doubled, is_pooled, has_torch in answers:
        is_pooled = is_pooled and double(doubled)[1]
        print(f"right {(doubled == 2 * array).all()}, in the pool {is_pooled}, torch {has_torch}")
