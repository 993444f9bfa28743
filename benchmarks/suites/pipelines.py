"""Datasets that do real work, written as users write them, with out-of-place operations."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from suite import NO_CACHE, PAIR, REMEDIES, Suite
from suites import photos
from suites.loaders import Batches
from suites.photos import MEAN, STD


class Videos:
    """Turns 32 decoded frames to float, and crops, normalises and flips them."""

    def __init__(self) -> None:
        self.clips = [torch.randint(256, (32, 3, 256, 320), dtype=torch.uint8) for _ in range(2)]

    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> Any:
        clip = self.clips[index % 2].float() / 255
        clip = clip[:, :, index : index + 224, 3 * index : 3 * index + 224]
        clip = (clip - MEAN) / STD
        return clip.flip(-1), index


class Scans:
    """Casts a CT volume, clips it to a window, scales it and masks the air, all in numpy."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.scans = [random.integers(-1024, 2000, (128, 192, 192), np.int16) for _ in range(2)]
        inside = np.hypot(*np.ogrid[-96:96, -96:96]) < 90
        for scan in self.scans:
            scan[:, ~inside] = -1024

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> Any:
        volume = self.scans[index].astype(np.float32)
        volume = np.clip(volume, -1000, 400)
        volume = (volume + 1000) / 1400
        mask = volume > 0.1
        return (volume * mask)[None], mask[None]


class Recordings:
    """Turns clips of 16 kHz sound, of lengths between two numbers of seconds, into spectrograms."""

    def __init__(self, shortest: int, longest: int) -> None:
        least, spread = 16_000 * shortest, 16_000 * (longest - shortest)
        self.waves = [torch.randn(least + 7919 * n % spread) for n in range(23)]
        self.window = torch.hann_window(512)

    def __len__(self) -> int:
        return len(self.waves)

    def __getitem__(self, index: int) -> Any:
        spectrum = torch.stft(self.waves[index], 512, 160, window=self.window, return_complex=True)
        return torch.log(spectrum.abs() ** 2 + 1e-6).T


def pad_with_lengths(samples: list[Any]) -> Any:
    return pad_sequence(samples, batch_first=True), torch.tensor([len(each) for each in samples])


SLOW: dict[str, Any] = {"batches": 56, "cycle": photos.LARGE // 4, "least_seconds": 3}
PIPELINES = [
    Batches("video", "video clips", Videos, 2),
    Batches("scans", "3D scans in numpy", Scans, 2),
    Batches("audio", "audio spectrograms", partial(Recordings, 10, 20), 16, pad_with_lengths),
    Batches(
        "audio32",
        "audio spectrograms, batches of 32",
        partial(Recordings, 12, 19),
        32,
        pad_with_lengths,
    ),
    Batches("jpeg", "small JPEGs", photos.Small, 32),
    *(
        Batches(name, f"large JPEGs, {way}", dataset, 4, **SLOW)
        for name, way, dataset in [
            ("pillow", "Pillow alone", photos.ByPillow),
            ("tensors", "Pillow and tensors", photos.ByTensors),
            ("opencv", "OpenCV", photos.ByOpenCv),
        ]
    ),
]
MIXED = Batches("mixed", "JPEGs of mixed sizes, six workers", photos.Mixed, 16, workers=6)
SOURCES = (*PAIR, *REMEDIES, NO_CACHE)
SPEEDS = [each.workload("speed", SOURCES, target=1) for each in PIPELINES]
# Its six workers deliver in bursts, so only a whole epoch gives a true rate.
SPEEDS += [MIXED.workload("epochs", SOURCES, target=1)]
# Fourteen batches cover every crop of the large JPEGs.
SAMPLED = [*(each.but(batches=14) for each in PIPELINES), MIXED.but(batches=120)]
FOOTPRINTS = [each.workload("footprint", (*PAIR, "tcmalloc", NO_CACHE)) for each in SAMPLED]
SUITES = {"pipelines": Suite(SPEEDS, seconds=0.6), "footprints": Suite(FOOTPRINTS, rounds=1)}
