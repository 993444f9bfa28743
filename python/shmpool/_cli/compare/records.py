"""Reading what the processes of a run have written about their loaders and batches."""

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]


class LoaderId(NamedTuple):
    """It is the same in every run, and in every rank."""

    dataset: str
    made_at: str
    number: int  # among a process's loaders that are alike in the rest


class StreamId(NamedTuple):
    loader: LoaderId
    rank: int
    process: int  # among those of that rank, in the order of their start


@dataclasses.dataclass
class Stream:
    """The batches that one process got from one loader."""

    about: Record
    batches: list[Record]


class Trainer:
    """The file of a process that has started a loader."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.events: dict[str, list[Record]] = collections.defaultdict(list)

    def read_on(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):  # the last one may be half written
                    self._offset += len(line)
                    record = json.loads(line)
                    self.events[record["event"]].append(record)


class Records:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._trainers: dict[Path, Trainer] = {}

    def read_on(self) -> None:
        for path in self._folder.glob("*.jsonl"):
            self._trainers.setdefault(path, Trainer(path)).read_on()

    def counts(self) -> list[int]:
        """The batches of each trainer, with a zero for each rank that has yet to show itself."""
        counts = [len(trainer.events["batch"]) for trainer in self._trainers.values()]
        ranks = max((process["ranks"] for process in self._all("process")), default=1)
        return counts + [0] * (ranks - len(counts))

    def scratch_folders(self) -> list[str]:
        return [folder for record in self._all("scratch") for folder in record["folders"]]

    def streams(self) -> dict[StreamId, Stream]:
        found = {}
        trainers = [each.events for each in self._trainers.values() if each.events["batch"]]
        ranks = collections.Counter[int]()
        for events in sorted(trainers, key=lambda events: events["process"][0]["started"]):
            rank, alike = events["process"][0]["rank"], collections.Counter[tuple[str, str]]()
            for number, about in enumerate(events["loader"]):
                name = about["dataset"], about["made_at"]
                if batches := [each for each in events["batch"] if each["loader"] == number]:
                    key = StreamId(LoaderId(*name, alike[name]), rank, ranks[rank])
                    found[key] = Stream(about, batches)
                    alike[name] += 1
            ranks[rank] += 1
        return found

    def _all(self, event: str) -> list[Record]:
        return [record for trainer in self._trainers.values() for record in trainer.events[event]]
