"""`shmpool compare` on libraries that wrap, rebuild or replace torch's loader."""

import json
import sys

import pytest

from support import python

LIGHTNING = """
import sys
import lightning, torch
from torch.utils.data import DataLoader, TensorDataset, random_split

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.parts = random_split(TensorDataset(torch.rand(64, 8)), [48, 16])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 4, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 4, num_workers=1)

    def training_step(self, batch):
        return self.layer(batch[0]).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False}
    options = {"max_epochs": -1, "reload_dataloaders_every_n_epochs": 1, **quiet}
    lightning.Trainer(accelerator="cpu", devices=int(sys.argv[1]), **options).fit(Model())
"""
TORCHDATA = """
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

if __name__ == "__main__":
    loader = StatefulDataLoader(torch.rand(64, 8), 4, shuffle=True)
    while True:
        for batch in loader:
            pass
"""
TRAINER = """
import sys
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}

def rows(count):
    return [{"x": torch.rand(8), "labels": torch.rand(1)} for _ in range(count)]

arguments = transformers.TrainingArguments(
    sys.argv[1], use_cpu=True, report_to=[], dataloader_num_workers=1, num_train_epochs=100,
    eval_strategy="epoch", save_steps=2, save_total_limit=1,
)
trainer = transformers.Trainer(Model(8, 1), arguments, None, rows(64), rows(16))
trainer.train()
"""
MONAI = """
import torch
from monai.data import DataLoader, Dataset, MetaTensor
from monai.transforms import Compose, RandFlipd, RandSpatialCropd

volumes = [{"image": MetaTensor(torch.rand(1, 8, 8, 8))} for _ in range(16)]
transform = Compose([RandSpatialCropd("image", 4), RandFlipd("image", 0.5)]).set_random_state(0)
for dataset in (Dataset(volumes, transform), Dataset(volumes[:8])):
    list(DataLoader(dataset, batch_size=4, num_workers=1))
"""

pytestmark = pytest.mark.timeout(900)


def compare(source, folder, *arguments, options=()):
    (script := folder / "train.py").write_text(source)
    command = ["-m", "shmpool", "compare", "--yes", "--rounds=1", "--batches=30", "--json"]
    command += options
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    out, _ = python(*command, "--", sys.executable, script, *arguments, env=env, timeout=850)
    result = json.loads(out)
    assert result["batches"]["verdict"] == "identical"
    assert all(row["pool_was_on"] for loader in result["loaders"] for row in loader["rows"])
    return result


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_has_a_table_for_training_and_one_for_validation(ranks, tmp_path):
    result = compare(LIGHTNING, tmp_path, ranks)
    assert result["batches"]["compared"] == 30 * ranks
    loaders = [(each["samples"], each["processes"]) for each in result["loaders"]]
    assert sorted(loaders) == [(16, ranks), (48, ranks)]
    assert all(each["made_at"].startswith("train.py:") for each in result["loaders"] if ranks == 1)


def test_torchdata_loader_is_seen_and_given_workers(tmp_path):
    (loader,) = compare(TORCHDATA, tmp_path, options=["--workers=2"])["loaders"]
    assert loader["rows"][0]["workers"] == 2 and loader["made_at"] == "train.py:6"


def test_trainers_loaders_are_headed_by_the_scripts_line_and_its_checkpoint_is_whole(tmp_path):
    result = compare(TRAINER, tmp_path, tmp_path / "out")
    loaders = [(each["samples"], each["made_at"]) for each in result["loaders"]]
    assert loaders == [(64, "train.py:17"), (16, "train.py:17")]
    assert all((each / "trainer_state.json").stat().st_size for each in tmp_path.glob("out/check*"))
    assert list(tmp_path.glob("out/check*"))


def test_monais_addresses_are_named_and_all_else_is_compared(tmp_path):
    random, fixed = (each["batches"] for each in compare(MONAI, tmp_path)["loaders"])
    assert random["unstable_fields"] and fixed["unstable_fields"] == []
    assert all("._applied_operations[" in field for field in random["unstable_fields"])
    assert any(field.endswith('["id"]') for field in random["unstable_fields"])
