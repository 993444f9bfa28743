"""Small seeded training jobs that never name shmpool. Usage: library_jobs.py NAME

START_METHOD in the environment says how their loaders start workers.

Each prints a digest of its batches and final weights, the pool's allocations for each batch, and
the number of blocks in the sharing pool.
"""

import functools
import hashlib
import json
import os
import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

DIGEST = hashlib.sha256()
BATCHES = []


def note(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            value = type(value).__name__, value.dtype, value.tolist()
        DIGEST.update(repr(value).encode())


def saw(*parts):
    """Kept until the end, so that a block reused too early would show."""
    BATCHES.append(parts)


def report(model):
    for parts in BATCHES:
        note(*parts)
    note(*model.state_dict().values())
    result = {"digest": DIGEST.hexdigest(), "per_batch": 0, "shared_blocks": 0}
    if "shmpool" in sys.modules:
        stats = sys.modules["shmpool"].stats()
        result["per_batch"] = stats.allocations / len(BATCHES)
        result["shared_blocks"] = stats.shared_live_blocks
    os.write(1, f"\nRESULT {json.dumps(result)}\n".encode())


def step(model, loss):
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad
    model.zero_grad()


def fit(batches, features, inputs_and_more, model=None):
    model = model or nn.Linear(features, 1)
    for batch in batches:
        inputs, *more = inputs_and_more(batch)
        saw(inputs, *more)
        step(model, model(inputs.as_subclass(torch.Tensor).float().flatten(1)).square().mean())
    return model


def table():
    return TensorDataset(torch.rand(64, 8), torch.rand(64, 1))


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 1)

        def training_step(self, batch):
            saw(*batch)
            return nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def validation_step(self, batch):
            saw(*batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(
        model,
        DataLoader(table(), 8, shuffle=True, num_workers=2, persistent_workers=True),
        DataLoader(table(), 8, num_workers=2),
    )
    return model


def transformers():
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    class Noting(Trainer):
        def training_step(self, model, inputs, *more):
            saw(*inputs.values())
            return super().training_step(model, inputs, *more)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    rows = [{"input_ids": torch.randint(50, (12,)), "label": n % 2} for n in range(48)]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = TrainingArguments(folder, dataloader_num_workers=2, use_cpu=True, **quiet)
        Noting(model, arguments, train_dataset=rows).train()
    return model


def collators():
    """Hugging Face's collators, with a tokenizer made here so that nothing is downloaded."""
    from tokenizers import Tokenizer, models
    from transformers import (
        DataCollatorForLanguageModeling,
        DataCollatorWithPadding,
        PreTrainedTokenizerFast,
    )

    words = ["[PAD]", "[MASK]", "[UNK]", *map(str, range(97))]
    vocabulary = models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), **special)
    # Each tensor of a batch is over 1 MiB, so it is large to a worker's allocator.
    rows = [{"input_ids": torch.randint(3, 100, (4200 + 7 * n,)).tolist()} for n in range(128)]

    def parts(batch):
        return batch["input_ids"][:, :8], type(batch).__name__, *batch.values()

    model = None
    for collator in (DataCollatorWithPadding, DataCollatorForLanguageModeling):
        loader = DataLoader(rows, 32, shuffle=True, num_workers=2, collate_fn=collator(tokenizer))
        model = fit(loader, 8, parts, model)
    return model


def datasets():
    from datasets import Dataset

    stream = Dataset.from_dict({"x": torch.rand(64, 8).tolist()}).to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=0, buffer_size=16).with_format("torch")
    loader, model = DataLoader(stream, 8, num_workers=2, persistent_workers=True), None
    for epoch in range(2):
        stream.set_epoch(epoch)
        model = fit(loader, 8, lambda batch: [batch["x"]], model)
    assert not torch.equal(BATCHES[0][0], BATCHES[len(BATCHES) // 2][0]), "set_epoch went unseen"
    return model


def each(transform, rows):
    return [transform(row) for row in rows]


def unchanged(batch):
    return batch


def torchvision():
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip()])
    image = tv_tensors.Image(torch.rand(3, 16, 16))
    boxes = tv_tensors.BoundingBoxes([[1, 2, 9, 12]], format="XYXY", canvas_size=(16, 16))
    samples = [(image, boxes, tv_tensors.Mask(image[0] > 0.5))] * 32
    loader = DataLoader(samples, 4, num_workers=2, collate_fn=functools.partial(each, transform))

    def parts(batch):
        last = batch[-1][1]
        inputs = torch.stack([sample[0] for sample in batch])
        return inputs, *(part for sample in batch for part in sample), last.format, last.canvas_size

    return fit(loader, 192, parts)


def geometric():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCNConv

    graphs = [Data(torch.rand(n, 4), torch.randint(n, (2, 3 * n))) for n in range(3, 35)]
    model = GCNConv(4, 2)
    for batch in DataLoader(graphs, 4, shuffle=True, num_workers=2):
        saw(batch.x, batch.edge_index, batch.batch, batch[1].x)
        step(model, model(batch.x, batch.edge_index).square().mean())
    return model


def monai():
    from monai.data import DataLoader, Dataset, MetaTensor
    from monai.transforms import Compose, RandFlipd, RandSpatialCropd

    volumes = [
        {"image": MetaTensor(torch.rand(1, 8, 8, 8), torch.eye(4) * (n + 1), meta={"case": n})}
        for n in range(16)
    ]
    transform = Compose([RandSpatialCropd("image", 4), RandFlipd("image", 0.5)]).set_random_state(0)

    def parts(batch):
        image = batch["image"]
        return (
            image,
            image.affine,
            image.meta["case"],
            [len(ops) for ops in image.applied_operations],
        )

    return fit(DataLoader(Dataset(volumes, transform), batch_size=4, num_workers=2), 64, parts)


def tensordict():
    from tensordict import TensorDict

    data = TensorDict({"x": torch.rand(64, 8), "more": {"y": torch.arange(64)}}, batch_size=[64])
    loader = DataLoader(data, 8, shuffle=True, num_workers=2, collate_fn=unchanged)
    return fit(loader, 8, lambda batch: (batch["x"], batch["more", "y"], batch.batch_size))


def torchdata():
    from itertools import islice

    from torchdata.stateful_dataloader import StatefulDataLoader

    data = table()
    first, resumed = (StatefulDataLoader(data, 8, shuffle=True, num_workers=2) for _ in range(2))
    model = fit(islice(first, 3), 8, tuple)
    resumed.load_state_dict(first.state_dict())
    fit(resumed, 8, tuple, model)
    assert len(torch.cat([inputs for inputs, _ in BATCHES]).unique(dim=0)) == 64 == 8 * len(BATCHES)
    return model


def pendulum():
    from torchrl.envs import PendulumEnv

    return PendulumEnv()


def torchrl():
    """Two collector processes roll out a shared policy, whose weights change between batches."""
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiSyncCollector

    model = nn.Linear(1, 1).share_memory()
    policy = TensorDictModule(Torque(model), in_keys=["th"], out_keys=["action"])
    collector = MultiSyncCollector([pendulum] * 2, policy, frames_per_batch=16, total_frames=64)
    collector.set_seed(0)
    for rollout in collector:
        saw(*(rollout[key].clone() for key in ("th", "action", ("next", "reward"))))
        step(model, (model(rollout["th"][..., None]) - rollout["next", "reward"]).square().mean())
        collector.update_policy_weights_()
    collector.shutdown()
    return model


class Torque(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, angle):
        return self.layer(angle[..., None]).tanh()


def choose_start_method():
    torch.multiprocessing.set_start_method(os.environ.get("START_METHOD", "fork"), force=True)


def rank(number, meeting_point):
    choose_start_method()
    torch.manual_seed(0)
    torch.distributed.init_process_group(
        "gloo", f"file://{meeting_point}", rank=number, world_size=2
    )
    data, model = table(), nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    report(
        fit(DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=2), 8, tuple, model)
    )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    name, *arguments = sys.argv[1:]
    if name == "torchrun":
        rank(int(os.environ["RANK"]), *arguments)
    elif name == "mp.spawn":
        torch.multiprocessing.spawn(rank, arguments, nprocs=2)
    else:
        if name != "torchrl":  # which chooses for itself
            choose_start_method()
        report(globals()[name]())
