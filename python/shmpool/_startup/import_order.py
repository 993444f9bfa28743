"""Which libraries a fork server may import ahead of the main script.

Some libraries must be imported before torch, and nothing says which. So torch is preloaded only if
the trainer imported nothing before it that could be such a library. ``sys.modules`` shows the
order: a module enters it as its import begins, and moves to the end once that is over.
"""

import itertools
import sys

_PRELOADED = {
    "torch": "torch",
    "torchvision": "torchvision",
    "torchdata": "torchdata.stateful_dataloader",
}
# Torch or torchvision imports each of these itself, so none of them has to come first.
_INDIFFERENT = {
    *("cython_runtime", "dill", "filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx"),
    *("numpy", "opt_einsum", "optree", "packaging", "PIL", "psutil", "setuptools", "shmpool"),
    *("sympy", "tqdm", "typing_extensions", "yaml", *_PRELOADED, *sys.stdlib_module_names),
}


def obstacles() -> list[str]:
    """The packages that were imported before torch, and may have to be."""
    names = filter(_may_need_its_place, _BEFORE_TORCH)
    return sorted({name.partition(".")[0] for name in names})


def safe_to_preload() -> list[str]:
    """Torch, and what may follow it, where there are no obstacles."""
    found: dict[str, None] = {"torch": None}
    inside = None
    for name in itertools.dropwhile("torch".__ne__, _imported()):
        package = name.partition(".")[0]
        if package in _PRELOADED and package not in found:
            found[package], inside = None, package
        if inside is None and _may_need_its_place(name):
            break
        if name == inside:  # what a library imports itself stands before its own name
            inside = None
    return [_PRELOADED[package] for package in found if _PRELOADED[package] in sys.modules]


def _imported() -> list[str]:
    """Without the modules that every interpreter has from its start, as those of .pth files."""
    names = list(sys.modules)
    return names[names.index("site") :] if "site" in names else names


def _may_need_its_place(name: str) -> bool:
    """A module with a private name is imported by another, which is judged in its place."""
    package = name.partition(".")[0]
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    return not (package in _INDIFFERENT or name.startswith("_") or main.startswith(f"{name}."))


# With SHMPOOL=1 this runs inside `import torch`, so it also sees the modules that import torch.
_BEFORE_TORCH = list(itertools.takewhile(lambda name: name.split(".")[0] != "torch", _imported()))
