"""Seeded jobs that pass NumPy arrays between processes. Usage: array_jobs.py NAME

Each prints a digest of what it received, its rate, and the most that the sharing pool reserved.
"""

import hashlib
import json
import sys
import time

import gymnasium
import numpy as np
import torch  # noqa: F401  (as a training script would)
from batchgenerators.dataloading.data_loader import SlimDataLoaderBase
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
from batchgenerators.transforms.spatial_transforms import MirrorTransform


class Patches(SlimDataLoaderBase):
    def generate_train_batch(self):
        corners = np.random.randint(32, size=self.batch_size)
        data = np.stack([self._data[:, corner : corner + 96] for corner in corners])
        return {"data": data, "seg": (data > 0.5).astype(np.uint8)}


def batchgenerators():
    volume = np.random.default_rng(0).random((1, 128, 128, 128), np.float32)
    mirror = MirrorTransform(axes=(0,))
    augmenter = MultiThreadedAugmenter(Patches(volume, 2), mirror, 2, 2, [1, 2], wait_time=0.001)
    for _ in range(60):
        batch = next(augmenter)
        yield batch["data"], batch["seg"]
    augmenter._finish()


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (480, 640, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = self.np_random.integers(256, size=(480, 640, 3), dtype=np.uint8)
        return self.picture, {}

    def step(self, action):
        self.picture += np.uint8(action)
        return self.picture, 1.0, False, False, {}


def vector_environment():
    environments = gymnasium.vector.AsyncVectorEnv([Camera] * 2, shared_memory=False)
    environments.reset(seed=0)
    for step in range(300):
        yield environments.step(np.array([step % 4, 1]))[:1]
    environments.close()


if __name__ == "__main__":
    digest, times, reserved = hashlib.sha256(), [], 0
    for arrays in globals()[sys.argv[1]]():
        times.append(time.perf_counter())
        for array in arrays:
            digest.update(array.ravel()[::97].tobytes())
    if "shmpool" in sys.modules:
        reserved = sys.modules["shmpool"].stats().shared_reserved_bytes
    rate = (len(times) - 11) / (times[-1] - times[10])
    print("RESULT", json.dumps({"digest": digest.hexdigest(), "reserved": reserved, "per_s": rate}))
