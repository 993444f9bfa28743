"""Train a small residual network with pinning and non_blocking copies, on stock and on shmpool.

It needs only torch and NumPy. Without a GPU it runs on the CPU, with a stand-in for pinning.
"""

import argparse
import collections
import functools
import os
import statistics
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import shmpool
from measure import Figures, isolated, prepare
from report import spread, table

BATCH_SIZE, SIDE, CLASSES = 64, 224, 10
COLUMNS = {
    "per_s": "Steps a second",
    "waited": "Waited for data, % of the time",
    "pin_ms": "Pin thread's CPU, ms a step",
    "copy": "The pinning copy, % of that",
}


class Images(torch.utils.data.Dataset[Any]):
    """Crops and normalises images that are in memory. A label is the first pixel's value."""

    def __init__(self) -> None:
        self.images = torch.randint(256, (32, 3, 256, 256), dtype=torch.uint8)

    def __len__(self) -> int:
        return 100_000 * BATCH_SIZE

    def __getitem__(self, index: int) -> Any:
        at = index % 31
        crop = self.images[index % len(self.images), :, at : at + SIDE, at : at + SIDE]
        return (crop.float() - 128) / 64, int(crop[0, 0, 0])


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = nn.Sequential(*layer(width, width, 3, 1), *layer(width, width, 3, 1)[:-1])

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(features + self.inner(features))


def layer(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]


def network(width: int) -> nn.Module:
    layers = [*layer(3, width, 4, 4)]
    for inputs in (width, 2 * width, 4 * width):
        layers += [*layer(inputs, 2 * inputs, 3, 2), Residual(2 * inputs)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, CLASSES)
    return nn.Sequential(*layers, *head)


def pretend_to_have_a_gpu() -> Callable[[torch.Tensor], torch.Tensor]:
    """Have torch start its pin thread, and return a copy into reused buffers, as pinning makes."""
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = lambda _: None
    if hasattr(torch, "accelerator"):
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda _: None
    free = collections.defaultdict(list)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        buffers = free[tensor.shape, tensor.dtype]
        buffer = buffers.pop() if buffers else torch.empty_like(tensor)
        lent = buffer.copy_(tensor).detach()
        weakref.finalize(lent, buffers.append, buffer)
        return lent

    return copy


class PinThread:
    """Times each pinning copy, and learns from the first one which thread makes them."""

    def __init__(self, pin: Callable[..., torch.Tensor]) -> None:
        self.copy_seconds, self.clock = 0.0, 0

        def timed(*arguments: Any, **options: Any) -> torch.Tensor:
            self.clock = time.pthread_getcpuclockid(threading.get_ident())
            began = time.thread_time()
            pinned = pin(*arguments, **options)
            self.copy_seconds += time.thread_time() - began
            return pinned

        torch.Tensor.pin_memory = timed

    def seconds(self) -> tuple[float, float]:
        """All of the thread's CPU time so far, and that of its copies."""
        return time.clock_gettime(self.clock), self.copy_seconds


def train(with_pool: bool, on_gpu: bool, workers: int, seconds: float) -> Figures:
    if with_pool:
        shmpool.enable()
    else:
        shmpool.disable()  # in case SHMPOOL=1 is set
    device = torch.device("cuda" if on_gpu else "cpu")
    model = network(64 if on_gpu else 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    wrong = torch.zeros((), dtype=torch.int64, device=device)
    pin_thread = PinThread(torch.Tensor.pin_memory if on_gpu else pretend_to_have_a_gpu())
    batches = iter(DataLoader(Images(), BATCH_SIZE, num_workers=workers, pin_memory=True))

    def steps(count: int) -> float:
        """Returns how long they waited for data."""
        waited = 0.0
        for _ in range(count):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            images, labels = (part.to(device, non_blocking=True) for part in batch)
            wrong.add_((images[:, 0, 0, 0] * 64 + 128 != labels).sum())
            with torch.autocast("cuda", enabled=on_gpu):
                loss = nn.functional.cross_entropy(model(images), labels % CLASSES)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return waited

    def now() -> tuple[float, ...]:
        assert wrong.item() == 0, "images arrived with the wrong labels"  # this waits for the GPU
        return time.perf_counter(), *pin_thread.seconds()

    steps((20 if on_gpu else 2) * workers)
    before, waits = now(), []
    while not waits or time.perf_counter() < before[0] + seconds:
        waits.append(steps(workers))
    took, pin, copy = (end - start for start, end in zip(before, now(), strict=True))
    count = len(waits) * workers
    return {
        "per_s": count / took,
        "waited": 100 * sum(waits) / took,
        "pin_ms": 1000 * pin / count,
        "copy": 100 * copy / pin,
    }


def row(name: str, runs: list[Figures]) -> list[str]:
    columns = ([run[figure] for run in runs] for figure in COLUMNS)
    return [name, *(spread(statistics.median(each), min(each), max(each)) for each in columns)]


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="for each measurement")
    parser.add_argument("--workers", type=int, default=min(8, cores))
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.workers) < 1:
        parser.error("--rounds and --workers must be at least 1")
    prepare()
    # Only forks touch CUDA, since a process that has done so cannot pass it on to them.
    gpu = isolated(lambda: torch.cuda.get_device_name() if torch.cuda.is_available() else None)
    print(f"torch {torch.__version__}, {cores} cores, {arguments.workers} workers.", end=" ")
    print(gpu or "No GPU: this trains on the CPU, and a plain copy stands in for pinning.", "\n")
    runs: dict[bool, list[Figures]] = {False: [], True: []}
    options = gpu is not None, arguments.workers, arguments.seconds
    for number in range(arguments.rounds):
        for with_pool in (True, False) if number % 2 else (False, True):
            runs[with_pool].append(isolated(functools.partial(train, with_pool, *options)))
    print(table(["", *COLUMNS.values()], [row("stock", runs[False]), row("shmpool", runs[True])]))


if __name__ == "__main__":
    main()
