"""How a folder has changed since the last run. Photos are recognised by their digests, under any name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensight.collection.folder import FolderEntry


class KnownPhoto(NamedTuple):
    image_id: int
    name: str
    digest: str | None
    """None if the photo's features are lost."""


class FolderChanges(NamedTuple):
    """Each field is keyed by image id."""

    touched: dict[int, FolderEntry]
    """The same name and contents, but a new stamp."""
    renamed: dict[int, FolderEntry]
    restored: dict[int, FolderEntry]
    """Archived photos that the folder holds again."""
    removed: dict[int, str]
    """The names of the photos that no file holds now."""


def compare(
    unconfirmed: Sequence[KnownPhoto], archived: Sequence[KnownPhoto], files: Mapping[FolderEntry, str]
) -> FolderChanges:
    """Match each file to a known photo by its digest. Among identical photos, one of the same name is preferred."""
    unmatched: dict[str | None, dict[int, KnownPhoto]] = defaultdict(dict)
    for photo in (*unconfirmed, *archived):
        unmatched[photo.digest][photo.image_id] = photo
    named = {(photo.name, photo.digest): photo.image_id for photo in (*archived, *unconfirmed)}
    changes = FolderChanges({}, {}, {}, {photo.image_id: photo.name for photo in unconfirmed})
    for entry, digest in sorted(files.items(), key=lambda file: (file[0].name, file[1]) not in named):
        if copies := unmatched.get(digest):
            photo = copies.pop(named.get((entry.name, digest), next(iter(copies))))
            if changes.removed.pop(photo.image_id, None) is None:
                changes.restored[photo.image_id] = entry
            else:
                (changes.touched if photo.name == entry.name else changes.renamed)[photo.image_id] = entry
    return changes
