"""Train a small classifier on made-up video clips, which take longer to load than to learn.

Try it with: shmpool compare -- python examples/train_clips.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset[tuple[torch.Tensor, int]]):
    """Random crops of 16 frames from two videos, of which the second is brighter."""

    def __init__(self) -> None:
        shape = (3, 64, 256, 320)
        self.videos = [torch.randint(most, shape, dtype=torch.uint8) for most in (200, 256)]

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        first, top, left = (int(torch.randint(most, ())) for most in (48, 32, 96))
        clip = self.videos[index % 2][:, first : first + 16, top : top + 224, left : left + 224]
        return (clip / 255 - 0.45) / 0.225, index % 2


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(Clips(), batch_size=4, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.Conv3d(3, 2, 2, stride=16), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for clips, labels in loader:
        loss = nn.functional.cross_entropy(model(clips), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.8f}")


if __name__ == "__main__":
    main()
