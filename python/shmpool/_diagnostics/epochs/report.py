"""The report on an epoch, and the text that ``SHMPOOL_LOG`` makes of it."""

import dataclasses

from ..._base.errors import amount
from . import advice
from .figures import EpochReport, Figures


def of(figures: Figures) -> EpochReport:
    return dataclasses.replace(figures.totals, advice=advice.for_epoch(figures))


def text(report: EpochReport, name: str, epochs: int) -> str:
    lines = [
        f"{'an epoch' if epochs == 1 else f'{epochs} short epochs'} of {name}: {report.batches}"
        f" batches in {report.seconds:.1f} s, {report.batches / report.seconds:.1f} a second; the"
        f" loop waited for data {report.waited_seconds / report.seconds:.0%} of the time",
        f"{report.workers} worker(s): dataset {report.dataset_seconds:.1f} s, collate"
        f" {report.collate_seconds:.1f} s, sending {report.sending_seconds:.1f} s; CPU"
        f" {report.user_cpu_seconds:.1f} s user, {report.system_cpu_seconds:.1f} s system; private"
        f" memory {amount(report.private_bytes)}"
        + f", after giving back {amount(report.given_back_bytes)}"
        * bool(report.given_back_bytes),
        f"starting took {report.start_seconds:.2f} s; waits: {report.core_wait_seconds:.1f} s for"
        f" cores, {report.held_back_seconds:.1f} s for room in the pool",
        f"sent {amount(report.uncopied_bytes)} uncopied, {amount(report.copied_bytes)} copied,"
        f" {amount(report.pickled_bytes)} pickled",
    ]
    if report.advice is not None:
        lines.append(f"advice: {report.advice}")
    return "\n  ".join(lines)
