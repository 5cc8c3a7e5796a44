"""The stages of a run. Each asks the database what is missing, and does only that."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tensight.algorithms.rounding import ceil_div
from tensight.backends import Device, get_device
from tensight.collection import folder as files
from tensight.collection import pairs as pairings
from tensight.collection.changes import Known, compare
from tensight.collection.extraction import Extraction
from tensight.collection.folder import Entry, Source
from tensight.collection.matching import Matching
from tensight.collection.output import database_in, open_database
from tensight.collection.pairs import Pairing, Pairs
from tensight.collection.pairs_file import read_pairs
from tensight.collection.recipe import Recipe, model_digest
from tensight.collection.retrieval import Ranking, Signing
from tensight.collection.runners import THREADS, Runner, ahead, locally, threads
from tensight.collection.store import Store
from tensight.collection.summary import Progress, Skipped, Summary
from tensight.collection.writer import DatabaseWriter

_BLOCK_BYTES = 96 << 20  # of descriptors, which must fit WebGPU's smallest binding
_BLOCK_SIDE = 32


def open_runner(
    device: str | Device, scheduler: str | None, workers: int | None, recipe: Recipe
) -> AbstractContextManager[Runner]:
    if scheduler is None and workers is None:
        return locally(get_device(device))
    try:
        from tensight.collection.cluster import on_cluster
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"a cluster needs Dask: install tensight's `cluster` extra ({error})"
        ) from error
    return on_cluster(str(device), scheduler, workers, recipe)


class Run:
    """Making one checks all that can be checked before the output is touched."""

    def __init__(
        self, folder: Path, masks: Path | None, output: Path, recipe: Recipe, pairing: Pairing, sharing: str
    ) -> None:
        self._folder, self._output, self._recipe, self._pairing = folder, output, recipe, pairing
        self._sharing = sharing
        self._entries, self._skipped = files.survey(folder, masks, output)
        if not self._entries:
            raise self._no_photos()
        self._listed = None
        if pairing.choice not in pairings.MODES:
            names = [entry.name for entry in self._entries] + [name for name, _ in self._skipped]
            self._listed = read_pairs(Path(pairing.choice), names)
        self._model = model_digest(pairing.model) if pairing.choice == "retrieval" else ""
        self._notes: list[str] = []
        self._seconds: dict[str, float] = {}

    def _no_photos(self) -> ValueError:
        example = "".join(f" ({name}: {reason})" for name, reason in self._skipped[-1:])
        return ValueError(f"{self._folder} has no photo that can be used{example}")

    def finish(self, runner: AbstractContextManager[Runner], progress: Progress) -> Summary:
        with ExitStack() as stack:
            self._runner, self._progress = stack.enter_context(runner), progress
            db = stack.enter_context(open_database(self._output, self._recipe.settings, self._notes))
            self._readers = stack.enter_context(threads("tensight-read"))
            self._store, self._clerk = (
                Store(db, self._recipe.settings),
                stack.enter_context(DatabaseWriter(db)),
            )
            extracted = self._extract()
            stored = self._clerk.ask(self._store.photos)
            if not stored:
                raise self._no_photos()
            entries = [entry for entry in self._entries if entry.name in stored]
            matched = self._match(entries, [stored[entry.name].image_id for entry in entries])
            totals = self._clerk.ask(self._store.totals)
        return Summary(
            database=database_in(self._output),
            device=self._runner.description,
            photos=len(stored),
            keypoints=sum(photo.keypoints or 0 for photo in stored.values()),
            pairs=totals.pairs,
            verified=totals.verified,
            extracted=extracted,
            matched=matched,
            skipped=sorted(self._skipped, key=lambda skipped: files.natural(skipped.name)),
            unmatched=sorted(totals.unmatched, key=files.natural),
            notes=self._notes,
            seconds=self._seconds,
        )

    def _tracked(
        self, stage: str, results: Iterable[Any], total: int, batched: bool = False
    ) -> Iterator[Any]:
        if not total:
            return
        start, done = time.perf_counter(), 0
        self._progress(stage, done, total)
        for result in results:
            yield result
            done += len(result) if batched else 1
            self._progress(stage, done, total)
        self._clerk.flush()
        self._seconds[stage] = time.perf_counter() - start

    def _read(self, entries: Iterable[Entry]) -> Iterator[Source | Skipped]:
        return ahead(lambda entry: self._readers.submit(files.read, entry), entries, 4)

    def _digests(self, entries: Sequence[Entry]) -> dict[Entry, str]:
        """Of those that can be read."""
        sources = self._tracked("check", zip(entries, self._read(entries), strict=True), len(entries))
        return {entry: source.digest() for entry, source in sources if isinstance(source, Source)}

    def _catch_up(self) -> None:
        """Leave in the database just the photos that the folder still holds, under their present names."""
        stored, shelved = self._clerk.ask(self._store.photos), self._clerk.ask(self._store.shelved)
        database, stamps = database_in(self._output), {entry.name: entry.stamp for entry in self._entries}
        if added := [name for name, photo in stored.items() if photo.stamp is None]:
            raise ValueError(f"another program added {added[0]} to {database}, so it is left alone")
        doubtful = {
            name: Known(photo.image_id, name, None if photo.keypoints is None else photo.digest)
            for name, photo in stored.items()
            if photo.keypoints is None or photo.stamp != stamps.get(name)
        }
        if not (doubtful or shelved):
            return
        unsure = [entry for entry in self._entries if entry.name in doubtful or entry.name not in stored]
        changes = compare(list(doubtful.values()), shelved, self._digests(unsure))
        if stored and stamps.keys().isdisjoint(stored) and not (changes.renamed or changes.returned):
            raise ValueError(f"{database} holds none of the photos of {self._folder}; choose another output")
        self._clerk.ask(self._store.apply, changes)
        changed = sum(name in stamps for name in changes.left.values())
        counts = {
            "Photos that were renamed": len(changes.renamed),
            "Photos that came back, with their results": len(changes.returned),
            "Photos that are gone, whose results are shelved": len(changes.left) - changed,
            "Photos or masks that had changed or were unreadable, whose old results are shelved": changed,
        }
        self._notes += [f"{what}: {count:,}" for what, count in counts.items() if count]

    def _extract(self) -> int:
        """Photos are saved in order of name, so their ids do not depend on interruptions or on workers."""
        self._catch_up()
        stored, extracted = self._clerk.ask(self._store.photos), 0
        new = [entry for entry in self._entries if entry.name not in stored]
        results = self._runner.run(Extraction(self._recipe), self._read(new), THREADS)
        for entry, result in self._tracked("extract", zip(new, results, strict=True), len(new)):
            if isinstance(result, Skipped):
                self._skipped.append(result)
            else:
                self._clerk.post(self._store.add, entry, result)
                extracted += 1
        self._clerk.post(self._store.share_cameras, self._sharing)
        return extracted

    def _alike(self, entries: Sequence[Entry], ids: Sequence[int]) -> Pairs:
        signatures = self._clerk.ask(self._store.signatures, self._model)
        unsigned = {
            image_id: e for image_id, e in zip(ids, entries, strict=True) if image_id not in signatures
        }
        results = self._runner.run(
            Signing(self._pairing.model, self._model), self._read(unsigned.values()), THREADS
        )
        for image_id, signature in self._tracked(
            "retrieve", zip(unsigned, results, strict=True), len(unsigned)
        ):
            self._clerk.post(self._store.sign, image_id, self._model, signature)
            signatures[image_id] = signature
        table = np.stack([signatures[image_id] for image_id in ids])
        (nearest,) = self._runner.run(Ranking(self._pairing.neighbours), [table], 0)
        return pairings.with_each(nearest)

    def _chosen(self, entries: Sequence[Entry], ids: Sequence[int]) -> Pairs | None:
        """None for all pairs, which may be too many to list."""
        if self._listed is not None:
            numbers = {entry.name: number for number, entry in enumerate(entries)}
            return pairings.distinct([numbers.get(name, -1) for pair in self._listed for name in pair])
        if self._pairing.choice == "sequential":
            return pairings.sequential(len(ids), self._pairing.neighbours)
        return self._alike(entries, ids) if self._pairing.choice == "retrieval" else None

    def _match(self, entries: Sequence[Entry], image_ids: Sequence[int]) -> int:
        clerk, store, count = self._clerk, self._store, len(entries)
        chosen, ids = self._chosen(entries, image_ids), np.array(image_ids, np.int64)
        total = count * (count - 1) // 2 if chosen is None else len(chosen)
        left = total - clerk.ask(store.choose, None if chosen is None else ids[chosen])
        fitting = _BLOCK_BYTES // (2 * clerk.ask(store.descriptor_bytes) + 1)
        side = max(1, min(_BLOCK_SIDE, fitting, ceil_div(count, self._runner.workers)))
        blocks = (
            pairings.all_blocks(count, side) if chosen is None else pairings.blocks_of(chosen, count, side)
        )
        loaded = ahead(lambda block: clerk.submit(store.block, ids[block]), blocks, 1)
        results = self._runner.run(Matching(self._recipe.settings), filter(None, loaded), 1)
        for rows in self._tracked("match", results, left, batched=True):
            clerk.post(store.add_pairs, rows)
        return left
