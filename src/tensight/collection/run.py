"""The stages of a run. Each asks the database what is missing, and does only that."""

import io
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from PIL.ExifTags import IFD

from tensight.algorithms.rounding import ceil_div
from tensight.backends import Device, get_device
from tensight.collection import folder as files
from tensight.collection import mapping
from tensight.collection import pairs as pairings
from tensight.collection.cameras import with_focal
from tensight.collection.changes import KnownPhoto, compare
from tensight.collection.colmap import PairRow
from tensight.collection.extraction import ExtractionTask
from tensight.collection.folder import FolderEntry, PhotoBytes
from tensight.collection.matching import MatchingTask
from tensight.collection.output import database_in, open_database
from tensight.collection.pairs import Pairing, Pairs
from tensight.collection.pairs_file import read_pairs
from tensight.collection.priors import gps_position
from tensight.collection.pycolmap_process import relative_focal
from tensight.collection.retrieval import GlobalDescriptorTask, NearestPhotosTask
from tensight.collection.runners import (
    DeviceTask,
    TaskRunner,
    local_runner,
    prefetched,
    thread_count,
    thread_pool,
)
from tensight.collection.settings import RunConfig, model_digest
from tensight.collection.store import Store
from tensight.collection.summary import MapSummary, Progress, Skipped, Summary
from tensight.collection.writer import DatabaseWriter
from tensight.vision.decoding import ImageFile

_BLOCK_BYTES = 96 << 20  # of descriptors, which must fit WebGPU's smallest binding
_BLOCK_SIDE = 32  # a block's pairs involve at most twice this many photos


def open_runner(
    device: str | Device, scheduler: str | None, workers: int | None, config: RunConfig
) -> AbstractContextManager[TaskRunner]:
    if scheduler is None and workers is None:
        return local_runner(get_device(device))
    try:
        from tensight.collection.cluster import cluster_runner
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"a cluster needs Dask: install tensight's `cluster` extra ({error})"
        ) from error
    return cluster_runner(str(device), scheduler, workers, config)


class CollectionRun:
    """One call of `collect`. The constructor checks all that can be checked before the output is touched."""

    def __init__(
        self,
        folder: Path,
        masks: Path | None,
        output: Path,
        config: RunConfig,
        pairing: Pairing,
        sharing: str,
        mapper: str | None,
    ) -> None:
        self._folder, self._output, self._config, self._pairing = folder, output, config, pairing
        self._sharing, self._mapper = sharing, mapper
        self._notes: list[str] = []
        if mapper is not None:
            mapping.check(output)
        self._entries, self._skipped = files.scan(folder, masks, output)
        if not self._entries:
            raise self._no_photos()
        self._listed = None
        if pairing.choice not in pairings.MODES:
            names = [entry.name for entry in self._entries] + [name for name, _ in self._skipped]
            self._listed = read_pairs(Path(pairing.choice), names)
        self._model_digest = model_digest(pairing.model) if pairing.choice == "retrieval" else ""
        self._seconds: dict[str, float] = {}

    def _no_photos(self) -> ValueError:
        example = "".join(f" ({name}: {reason})" for name, reason in self._skipped[-1:])
        return ValueError(". ".join([f"{self._folder} has no photo that can be used{example}", *self._notes]))

    def execute(self, runner: AbstractContextManager[TaskRunner], progress: Progress) -> Summary:
        with ExitStack() as stack:
            self._runner, self._progress = stack.enter_context(runner), progress
            db = stack.enter_context(open_database(self._output, self._config.settings, self._notes))
            self._readers = stack.enter_context(thread_pool("tensight-read"))
            self._store = Store(db, self._config.settings)
            self._writer = stack.enter_context(DatabaseWriter(db))
            self._upgrade()
            extracted = self._extract()
            stored = self._writer.call(self._store.photos)
            if not stored:
                raise self._no_photos()
            entries = [entry for entry in self._entries if entry.name in stored]
            matched = self._match(entries, [stored[entry.name].image_id for entry in entries])
            totals = self._writer.call(self._store.totals)
            reconstruction = self._map(db, entries)
        return Summary(
            database=database_in(self._output),
            device=self._runner.description,
            photos=len(stored),
            keypoints=sum(photo.keypoints or 0 for photo in stored.values()),
            pairs=totals.pairs,
            verified=totals.verified,
            extracted=extracted,
            matched=matched,
            skipped=sorted(self._skipped, key=lambda skipped: files.natural_key(skipped.name)),
            unmatched=sorted(totals.unmatched, key=files.natural_key),
            notes=self._notes,
            seconds=self._seconds,
        )._with(reconstruction=reconstruction)

    def _upgrade(self) -> None:
        """A photo that was stored in format 1 gets its position, if its file still has the same name."""
        if self._writer.call(self._store.is_format_1):
            stored = self._writer.call(self._store.photos)
            entries = [entry for entry in self._entries if entry.name in stored]
            sources = self._with_progress("upgrade", self._read(entries), len(entries))
            positions = {
                stored[source.name].image_id: position
                for source in sources
                if isinstance(source, PhotoBytes) and source.digest() == stored[source.name].digest
                and (position := gps_position(ImageFile(io.BytesIO(source.contents[0]), "image").tags(IFD.GPSInfo)))
            }  # fmt: skip
            self._writer.call(self._store.upgrade, positions)

    def _map(self, db: sqlite3.Connection, entries: Sequence[FolderEntry]) -> MapSummary | None:
        if self._mapper is None:
            return None
        self._writer.flush()  # which leaves the connection to this thread
        start, seed = time.perf_counter(), self._config.settings.seed
        job = mapping.MappingJob(db, self._output, self._mapper, seed)
        if not job.is_done():
            job.run(entries, self._read, self._progress)
            self._seconds["map"] = time.perf_counter() - start
        return job.summary()

    def _with_progress(
        self, stage: str, results: Iterable[Any], total: int, batched: bool = False
    ) -> Iterator[Any]:
        """Pass a stage's results on while reporting its progress. At the end, commit and note its time."""
        if not total:
            return
        start, done = time.perf_counter(), 0
        self._progress(stage, done, total)
        for result in results:
            yield result
            done += len(result) if batched else 1
            self._progress(stage, done, total)
        self._writer.flush()
        self._seconds[stage] = time.perf_counter() - start

    def _read(self, entries: Iterable[FolderEntry]) -> Iterator[PhotoBytes | Skipped]:
        return prefetched(
            lambda entry: self._readers.submit(files.read, entry), entries, 4, lambda entry: entry.nbytes
        )

    def _digests(self, entries: Sequence[FolderEntry]) -> dict[FolderEntry, str]:
        """The digests of the entries that can be read."""
        sources = self._with_progress("check", zip(entries, self._read(entries), strict=True), len(entries))
        return {entry: source.digest() for entry, source in sources if isinstance(source, PhotoBytes)}

    def _sync_with_folder(self) -> None:
        """Leave in the database just the photos that the folder still holds, under their present names."""
        stored = self._writer.call(self._store.photos)
        archived = self._writer.call(self._store.archived_photos)
        database, stamps = database_in(self._output), {entry.name: entry.stamp for entry in self._entries}
        if added := [name for name, photo in stored.items() if photo.stamp is None]:
            raise ValueError(f"another program added {added[0]} to {database}, so it is left alone")
        unconfirmed = {
            name: KnownPhoto(photo.image_id, name, None if photo.keypoints is None else photo.digest)
            for name, photo in stored.items()
            if photo.keypoints is None or photo.stamp != stamps.get(name)
        }
        if not (unconfirmed or archived):
            return
        to_hash = [entry for entry in self._entries if entry.name in unconfirmed or entry.name not in stored]
        changes = compare(list(unconfirmed.values()), archived, self._digests(to_hash))
        if stored and stamps.keys().isdisjoint(stored) and not (changes.renamed or changes.restored):
            raise ValueError(f"{database} holds none of the photos of {self._folder}; choose another output")
        self._writer.call(self._store.apply, changes)
        changed = sum(name in stamps for name in changes.removed.values())
        counts = {
            "Photos that were renamed": len(changes.renamed),
            "Photos that came back, with their results": len(changes.restored),
            "Photos that are gone, whose results are archived": len(changes.removed) - changed,
            "Photos or masks that had changed or were unreadable, whose old results are archived": changed,
        }
        self._notes += [f"{what}: {count:,}" for what, count in counts.items() if count]

    def _extract(self) -> int:
        """Photos are saved in order of name, so their ids do not depend on interruptions or on workers."""
        self._sync_with_folder()
        stored, extracted = self._writer.call(self._store.photos), 0
        new = [entry for entry in self._entries if entry.name not in stored]
        results = self._runner.run(ExtractionTask(self._config), self._read(new), thread_count())
        for entry, result in self._with_progress("extract", zip(new, results, strict=True), len(new)):
            if isinstance(result, Skipped):
                self._skipped.append(result)
            else:
                if result.lens is not None and not result.camera.is_known:
                    focal = relative_focal(*result.lens) * max(result.camera[:2])
                    result = result._replace(camera=with_focal(result.camera, focal))
                self._writer.enqueue(self._store.add, entry, result)
                extracted += 1
        self._writer.enqueue(self._store.share_cameras, self._sharing)
        return extracted

    def _retrieved_pairs(self, entries: Sequence[FolderEntry], ids: Sequence[int]) -> Pairs:
        descriptors = self._writer.call(self._store.global_descriptors, self._model_digest)
        missing = {
            image_id: e for image_id, e in zip(ids, entries, strict=True) if image_id not in descriptors
        }
        results = self._runner.run(
            GlobalDescriptorTask(self._pairing.model, self._model_digest),
            self._read(missing.values()),
            thread_count(),
        )
        for image_id, descriptor in self._with_progress(
            "retrieve", zip(missing, results, strict=True), len(missing)
        ):
            self._writer.enqueue(self._store.add_global_descriptor, image_id, self._model_digest, descriptor)
            descriptors[image_id] = descriptor
        table = np.stack([descriptors[image_id] for image_id in ids])
        (nearest,) = self._runner.run(NearestPhotosTask(self._pairing.neighbours), [table], 0)
        return pairings.from_partners(nearest)

    def _nearby_pairs(self, ids: Sequence[int]) -> Pairs:
        """A photo without a position is paired with those before and after it by name."""
        positions, neighbours = self._writer.call(self._store.positions, ids), self._pairing.neighbours
        (located,) = np.nonzero(is_located := np.asarray(np.isfinite(positions).all(1)))
        if len(located) < 2:
            raise ValueError(
                f"spatial pairs need positions, but {len(located)} of the photos have GPS or a pose prior"
            )
        table = (positions[located] - np.median(positions[located], 0)).astype(np.float32)
        (nearest,) = self._runner.run(NearestPhotosTask(neighbours, "l2"), [table], 0)
        by_name = pairings.sequential(len(ids), ceil_div(neighbours, 2))
        if missing := len(ids) - len(located):
            self._notes.append(f"Photos without a position, which were paired by name: {missing:,}")
        return pairings.distinct(
            [*located[pairings.from_partners(nearest)], *by_name[~is_located[by_name].all(1)]]
        )

    def _chosen_pairs(self, entries: Sequence[FolderEntry], ids: Sequence[int]) -> Pairs | None:
        """The pairs to match. None stands for all pairs, which may be too many to list."""
        if self._listed is not None:
            numbers = {entry.name: number for number, entry in enumerate(entries)}
            return pairings.distinct([numbers.get(name, -1) for pair in self._listed for name in pair])
        if self._pairing.choice == "spatial":
            return self._nearby_pairs(ids)
        if self._pairing.choice == "sequential":
            return pairings.sequential(len(ids), self._pairing.neighbours)
        return self._retrieved_pairs(entries, ids) if self._pairing.choice == "retrieval" else None

    def _match(self, entries: Sequence[FolderEntry], image_ids: Sequence[int]) -> int:
        writer, store, count = self._writer, self._store, len(entries)
        chosen, ids = self._chosen_pairs(entries, image_ids), np.array(image_ids, np.int64)
        total = count * (count - 1) // 2 if chosen is None else len(chosen)
        remaining = total - writer.call(store.select_pairs, None if chosen is None else ids[chosen])
        fitting = _BLOCK_BYTES // (2 * writer.call(store.descriptor_bytes) + 1)
        side = max(1, min(_BLOCK_SIDE, fitting, ceil_div(count, self._runner.workers)))
        blocks = (
            pairings.all_blocks(count, side) if chosen is None else pairings.blocks_of(chosen, count, side)
        )
        loaded = prefetched(lambda block: writer.submit(store.load_block, ids[block]), blocks, 1)
        task: DeviceTask[list[PairRow]] = MatchingTask(self._config.settings)
        if self._config.settings.lightglue is not None:
            from tensight.collection.lightglue import LightGlueTask

            task = LightGlueTask(self._config)
        results = self._runner.run(task, filter(None, loaded), 1)
        for rows in self._with_progress("match", results, remaining, batched=True):
            writer.enqueue(store.add_pairs, rows)
        return remaining
