"""The warning for spawned workers, each of which unpickles its own copy of the dataset."""

from ..._base.errors import amount
from ..._base.interrupts import ignoring
from ..._base.runtime import runtime
from . import containers

# About what a worker takes before it has a dataset, once it has imported torch for itself.
_BARE_WORKER = 192 << 20


def warn_if_large(dataset: object, private_bytes: list[int]) -> None:
    """`private_bytes` has an entry for each worker, all of which have read their dataset."""
    copies = sum(size for size in private_bytes if size > _BARE_WORKER)
    if len(private_bytes) < 2 or copies == 0:
        return
    with ignoring(OSError):
        left = runtime.headroom().tightest().available
        # They count as large if they took over a third of what there was before them.
        if 2 * copies > left and (found := containers.describe(dataset)):
            runtime.warn_once(
                "copies",
                lambda: (
                    f"each of {len(private_bytes)} workers has its own copy of the dataset, because"
                    f" they were not forked. They take {amount(sum(private_bytes))}, and"
                    f" {amount(left)} of headroom is left. {found}"
                ),
            )
