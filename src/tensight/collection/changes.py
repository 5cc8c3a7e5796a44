"""What became of the photos that a database knows. They are recognised by their digests, under any name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensight.collection.folder import Entry


class Known(NamedTuple):
    image_id: int
    name: str
    digest: str | None
    """None if the photo's features are lost."""


class Changes(NamedTuple):
    """Each by image id."""

    touched: dict[int, Entry]
    renamed: dict[int, Entry]
    returned: dict[int, Entry]
    """From the shelf."""
    left: dict[int, str]
    """The names of the photos that no file holds now."""


def compare(doubtful: Sequence[Known], shelved: Sequence[Known], files: Mapping[Entry, str]) -> Changes:
    """Give each file, by its digest, a known photo. Among copies, one of its own name goes first."""
    spare: dict[str | None, dict[int, Known]] = defaultdict(dict)
    for photo in (*doubtful, *shelved):
        spare[photo.digest][photo.image_id] = photo
    named = {(photo.name, photo.digest): photo.image_id for photo in (*shelved, *doubtful)}
    changes = Changes({}, {}, {}, {photo.image_id: photo.name for photo in doubtful})
    for entry, digest in sorted(files.items(), key=lambda file: (file[0].name, file[1]) not in named):
        if copies := spare.get(digest):
            photo = copies.pop(named.get((entry.name, digest), next(iter(copies))))
            if changes.left.pop(photo.image_id, None) is None:
                changes.returned[photo.image_id] = entry
            else:
                (changes.touched if photo.name == entry.name else changes.renamed)[photo.image_id] = entry
    return changes
