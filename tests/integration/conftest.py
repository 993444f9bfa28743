import pytest
import torch


@pytest.fixture
def pinning(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: self.clone())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    if hasattr(torch, "accelerator"):
        stand_ins = {
            "is_available": lambda: True,
            "current_accelerator": lambda *_, **__: torch.device("cuda"),
            "current_device_index": lambda: 0,
            "set_device_index": lambda _: None,
        }
        for name, function in stand_ins.items():
            monkeypatch.setattr(torch.accelerator, name, function)


@pytest.fixture
def pin(request):
    if request.param:
        request.getfixturevalue("pinning")
    return request.param


@pytest.fixture
def early_warning(monkeypatch):
    monkeypatch.setattr("shmpool._diagnostics.failures.stalls.FIRST_WARNING", 0.3)
