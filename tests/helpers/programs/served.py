"""Prints what the workers and the plain children of a fork server find there as they begin."""

import sys

FOUND = set(sys.modules)

import json  # noqa: E402
import multiprocessing  # noqa: E402
import os  # noqa: E402

CONTEXT = multiprocessing.get_context("forkserver")
DRAWS = []
if "torch" in FOUND:
    import numpy as np
    import torch

    DRAWS += torch.rand(1).item(), np.random.rand()


def found():
    return sorted(FOUND & {"torch", "colorsys"})


def look(_):
    server = f"/proc/{os.getppid()}"
    return {
        "found": found(),
        "draws at import": DRAWS,
        "server's files": [os.readlink(entry) for entry in os.scandir(f"{server}/fd")],
        "server's threads": len(os.listdir(f"{server}/task")),
        "variables": [name for name in os.environ if "PRELOAD" in name and "SHMPOOL" in name],
    }


def main(*steps):
    from torch.utils.data import DataLoader

    CONTEXT.set_forkserver_preload(["colorsys", *(step for step in steps if step == "seeding")])
    if "early" in steps:
        reader, writer = CONTEXT.Pipe()
        early = CONTEXT.Process(target=reader.recv_bytes)
        early.start()
    options = {"num_workers": 2, "timeout": 60, "multiprocessing_context": CONTEXT}
    workers = list(DataLoader(range(2), collate_fn=look, **options))
    with CONTEXT.Pool(1) as pool:
        in_pool = pool.apply(found)
    if "early" in steps:
        writer.send_bytes(b"")
        early.join()
        assert early.exitcode == 0
    print(json.dumps([workers, in_pool]))


if __name__ == "__main__":
    main(*sys.argv[1:])
