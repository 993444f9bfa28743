"""The ranks of a distributed job, each in a fork."""

import os
import signal
import socket
import time

import psutil
import torch.distributed as dist

from forked import FORK


def inode(shared):
    return os.fstat(shared._file.fd).st_ino


def run_ranks(directory, machines, work):
    """Fork a rank for each host name. Return what `work` returned or raised in each of them."""

    def rank_main(rank, writer):
        os.setsid()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        socket.gethostname = lambda: machines[rank]
        store = f"file://{directory}/store"
        # Like NCCL, this default group cannot send a CPU tensor.
        dist.init_process_group("cuda:gloo", init_method=store, rank=rank, world_size=len(machines))
        try:
            writer.send(work(rank))
        except Exception as error:
            writer.send(error)
            time.sleep(600)  # with the traceback alive: the others must not depend on its end
        time.sleep(600)

    def result(rank, reader):
        while not reader.poll(0.05):
            if psutil.Process(rank.pid).status() == psutil.STATUS_ZOMBIE:
                return None
        return reader.recv()

    pipes = [FORK.Pipe(duplex=False) for _ in machines]
    ranks = [FORK.Process(target=rank_main, args=(n, pipe[1])) for n, pipe in enumerate(pipes)]
    for rank in ranks:
        rank.start()
    try:
        return [result(rank, pipe[0]) for rank, pipe in zip(ranks, pipes, strict=True)]
    finally:
        for rank in ranks:
            os.killpg(rank.pid, signal.SIGKILL)
            rank.join()
