"""Train a small residual network with pinning and non_blocking copies, on stock and on shmpool.

It needs only torch and NumPy. Without a GPU it runs on the CPU, with a stand-in for pinning.
"""

import collections
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import shmpool
from suite import SHMPOOL, Figures, Suite, Workload

BATCH_SIZE, SIDE, CLASSES = 64, 224, 10
WORKERS = min(8, len(os.sched_getaffinity(0)))
NO_GPU = "No GPU: it trains on the CPU, and a plain copy stands in for pinning"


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


def train(source: str, seconds: float) -> Figures:
    if source == SHMPOOL:
        shmpool.enable()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    model = network(64 if on_gpu else 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    wrong = torch.zeros((), dtype=torch.int64, device=device)
    pin_thread = PinThread(torch.Tensor.pin_memory if on_gpu else pretend_to_have_a_gpu())
    batches = iter(DataLoader(Images(), BATCH_SIZE, num_workers=WORKERS, pin_memory=True))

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

    steps((20 if on_gpu else 2) * WORKERS)
    before, waits = now(), []
    while not waits or time.perf_counter() < before[0] + seconds:
        waits.append(steps(WORKERS))
    took, pin, copy = (end - start for start, end in zip(before, now(), strict=True))
    count = len(waits) * WORKERS
    return {
        "per_s": count / took,
        "waited_percent": 100 * sum(waits) / took,
        "pin_ms": 1000 * pin / count,
        "copy_percent": 100 * copy / pin,
        "device": torch.cuda.get_device_name() if on_gpu else NO_GPU,
    }


WORKLOAD = Workload("resnet", f"a small residual network, {WORKERS} workers", train)
SUITES = {"gpu": Suite([WORKLOAD], rounds=3, seconds=10)}
