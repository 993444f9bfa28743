"""An interpreter that has imported one suite, and calls each of its functions in a new fork.

Grain's workers are spawned, and import this file again. So it imports torch only when it serves.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection


def serve(suite: str, connection: Connection) -> None:
    import torch

    from harness import load
    from measure import isolated

    workloads = {workload.name: workload for workload in load(suite).workloads}
    multiprocessing.set_start_method("fork")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    while True:
        try:
            name, source, seconds, modules = connection.recv()
        except EOFError:
            os._exit(0)  # Tearing torch down would only keep the next suite waiting.
        measure = workloads[name].measure
        assert callable(measure)
        for module in (*workloads[name].needs, *modules):
            importlib.import_module(module)
        gc.freeze()  # A full collection of torch's own objects must not land in a timing.
        connection.send(isolated(functools.partial(measure, source, seconds)))


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
