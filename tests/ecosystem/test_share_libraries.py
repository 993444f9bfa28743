"""`share` on the datasets of real libraries, which must give the same batches as without it."""

import json
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shmpool
from support import call, unchanged

pytestmark = [pytest.mark.timeout(700), pytest.mark.usefixtures("no_pool_yet")]
METHODS = pytest.mark.parametrize("method", ["fork", "forkserver"])


def is_shared(value):
    return isinstance(value, shmpool.SharedList | shmpool.SharedDict)


def plain(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.tolist(), plain(getattr(value, "affine", None))
    if isinstance(value, Image.Image):
        return value.tobytes()
    if hasattr(value, "items"):
        return type(value), [(key, plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(each) for each in value]
    return value


def compare(make, method, capfd, make_loader=DataLoader, **options):
    """Return the shared dataset, once its batches have been compared with those of another."""

    def epoch(dataset):
        torch.manual_seed(0)
        workers = {"num_workers": 2, "multiprocessing_context": method, "timeout": 200}
        return list(
            map(plain, make_loader(dataset, batch_size=64, shuffle=True, **workers, **options))
        )

    shmpool.enable()
    expected, shared = epoch(make()), shmpool.share(make())
    assert expected and epoch(shared) == expected
    assert "changed an item" not in capfd.readouterr().err
    return shared


@METHODS
def test_coco_detection(method, tmp_path, capfd):
    from torchvision.datasets import CocoDetection

    Image.new("RGB", (4, 4), "red").save(tmp_path / "image.png")
    points = np.random.default_rng(0).uniform(0, 4, (3000, 28)).tolist()
    annotations = [
        {"id": n, "image_id": n % 499, "category_id": n % 80, "iscrowd": 0, "area": each[0]}
        | {"bbox": each[:4], "segmentation": [each[4:]]}
        for n, each in enumerate(points)
    ]
    images = [{"id": n, "file_name": "image.png", "width": 4, "height": 4} for n in range(500)]
    categories = [{"id": n, "name": str(n)} for n in range(80)]
    path = tmp_path / "annotations.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    coco = compare(lambda: CocoDetection(tmp_path, path), method, capfd, collate_fn=unchanged).coco
    assert all(map(is_shared, (coco.anns, coco.imgToAnns, coco.dataset["annotations"])))
    unshared = CocoDetection(tmp_path, path).coco
    assert np.array_equal(coco.annToMask(coco.anns[7]), unshared.annToMask(unshared.anns[7]))


@METHODS
def test_image_folder(method, tmp_path, capfd):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    for label in range(8):
        (folder := tmp_path / str(label)).mkdir()
        Image.new("RGB", (3, 3), (label, 9, 99)).save(first := folder / "first.png")
        for n in range(400):
            (folder / f"{n:0200}.png").hardlink_to(first)
    transform = v2.Compose([v2.RandomCrop(2, padding=1), v2.PILToTensor()])
    dataset = compare(lambda: ImageFolder(tmp_path, transform), method, capfd)
    assert is_shared(dataset.samples) and dataset.imgs is dataset.samples


@METHODS
def test_monai_cache_dataset(method, capfd):
    from monai import data, transforms

    def make():
        rows = [{"image": np.full((1, 48, 48), n, np.float32), "label": n % 3} for n in range(128)]
        steps = [
            transforms.EnsureTyped("image"),
            transforms.Flipd("image", 0),
            transforms.RandGaussianNoised("image", prob=1),
            transforms.RandSpatialCropd("image", (4, 4)),
        ]
        return data.CacheDataset(rows, transforms.Compose(steps), progress=False)

    assert is_shared(compare(make, method, capfd, data.DataLoader)._cache)


def test_monai_cache_that_fills_as_it_is_read_is_left():
    from monai import data

    dataset = data.CacheDataset(list(range(200_000)), abs, runtime_cache=True, progress=False)
    assert shmpool.share(dataset)[7] == 7 and dataset._cache[7] == 7


@METHODS
def test_list_of_graphs(method, capfd):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    def make():
        edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
        return [Data(torch.full((3 + n % 5, 8), n), edges + 0, y=n) for n in range(800)]

    assert is_shared(compare(make, method, capfd, DataLoader))


def encode(chats):
    texts = [" ".join(turn["content"] for turn in chat["messages"]) for chat in chats]
    ids = torch.tensor([list(text.encode()[:16]) for text in texts])
    return {"input_ids": ids, "labels": ids}


def train_on_chats(how):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    class Noting(Trainer):
        def training_step(self, model, inputs, *more):
            print("BATCH", inputs["input_ids"].tolist())
            return super().training_step(model, inputs, *more)

    set_seed(0)
    chats = [
        {"messages": [{"role": role, "content": f"{n} {role} " * 90} for role in ("user", "bot")]}
        for n in range(800)
    ]
    model = GPT2LMHeadModel(GPT2Config(vocab_size=128, n_embd=8, n_layer=1, n_head=1))
    options = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    options |= {"dataloader_num_workers": 2, "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, per_device_train_batch_size=64, **options)
        dataset = shmpool.share(chats) if how == "call" else chats
        Noting(model, arguments, encode, dataset).train()
    print("BATCH", [each.sum().item() for each in model.parameters()])


def test_trainer_over_a_list_of_chats():
    def run(how, **variables):
        out, err = call(train_on_chats, how, env={"HF_HUB_OFFLINE": "1"} | variables, timeout=220)
        assert err.count("share replaced dataset (800 items") == (how != "stock"), err
        return [line for line in out.splitlines() if line.startswith("BATCH")]

    expected = run("stock")
    assert len(expected) == 40 and run("call", SHMPOOL_LOG="1") == expected
    assert run("variable", SHMPOOL="1", SHMPOOL_SHARE="1", SHMPOOL_LOG="1") == expected
