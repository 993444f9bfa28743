"""Reading what the processes of a run have written about their loaders and batches."""

import collections
import json
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]


class LoaderId(NamedTuple):
    """It is the same in every run, and in every rank."""

    dataset: str
    made_at: str
    number: int  # among a process's loaders that are alike in the rest


class Reading(NamedTuple):
    """What one process got from one loader. An epoch that was read to its end has an "end" last."""

    about: Record
    epochs: list[list[Record]]

    def batches(self) -> list[Record]:
        return [record for epoch in self.epochs for record in epoch if record["event"] == "batch"]


# The key is a process's rank, and its place among those of that rank, in the order of their start.
Readings = dict[tuple[int, int], Reading]


class Records:
    """Each process that has started a loader writes a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets = collections.Counter[Path]()
        self._files: dict[Path, dict[str, list[Record]]] = {}  # each one's records, by event

    def read_on(self) -> None:
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                for line in (line for line in file if line.endswith(b"\n")):  # not a half line
                    self._offsets[path] += len(line)
                    record = json.loads(line)
                    events = self._files.setdefault(path, collections.defaultdict(list))
                    events[record["event"]].append(record)

    def counts(self, event: str) -> list[int]:
        """For each process, with a zero for each rank that has yet to show itself."""
        ranks = max((process["ranks"] for process in self.all("process")), default=1)
        counts = [len(events[event]) for events in self._files.values()]
        return counts + [0] * (ranks - len(counts))

    def all(self, event: str) -> list[Record]:
        return [record for events in self._files.values() for record in events[event]]

    def loaders(self) -> dict[LoaderId, Readings]:
        found: dict[LoaderId, Readings] = {}
        trainers = [events for events in self._files.values() if events["batch"]]
        ranks = collections.Counter[int]()
        for events in sorted(trainers, key=lambda events: events["process"][0]["started"]):
            rank, alike = events["process"][0]["rank"], collections.Counter[tuple[str, str]]()
            for number, about in enumerate(events["loader"]):
                epochs: dict[int, list[Record]] = {}
                for record in sorted(events["batch"] + events["end"], key=lambda each: each["at"]):
                    if record["loader"] == number:
                        epochs.setdefault(record["epoch"], []).append(record)
                if epochs:
                    name = about["dataset"], about["made_at"]
                    readings = found.setdefault(LoaderId(*name, alike[name]), {})
                    readings[rank, ranks[rank]] = Reading(about, list(epochs.values()))
                    alike[name] += 1
            ranks[rank] += 1
        return found
