"""Prints what the workers and the plain children of a fork server find there as they begin."""

import sys

FOUND = set(sys.modules)

import json  # noqa: E402
import multiprocessing  # noqa: E402
import os  # noqa: E402

CONTEXT = multiprocessing.get_context("forkserver")


def look(_=None):
    import numpy as np
    import torch

    server = f"/proc/{os.getppid()}"
    return {
        "found": sorted(FOUND & {"torch", "colorsys"}),
        "draws": [torch.rand(1).item(), np.random.rand()],
        "server's files": [os.readlink(entry) for entry in os.scandir(f"{server}/fd")],
        "server's threads": len(os.listdir(f"{server}/task")),
        "variables": [name for name in os.environ if "PRELOAD" in name and "SHMPOOL" in name],
    }


def main(*steps):
    from support import items

    CONTEXT.set_forkserver_preload(["colorsys", *(step for step in steps if step == "seeding")])
    if "early" in steps:
        reader, writer = CONTEXT.Pipe()
        early = CONTEXT.Process(target=reader.recv_bytes)
        early.start()
    workers = list(items(look, 2, num_workers=2, multiprocessing_context=CONTEXT))
    with CONTEXT.Pool(1, maxtasksperchild=1) as pool:
        children = pool.map(look, range(2), chunksize=1)
    if "early" in steps:
        writer.send_bytes(b"")
        early.join()
        assert early.exitcode == 0
    print(json.dumps([workers, children]))


if __name__ == "__main__":
    main(*sys.argv[1:])
