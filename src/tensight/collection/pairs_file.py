"""Reading a file that names two photos on each line."""

import json
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from tensight.collection.pairs import MODES

_GAP = re.compile(r"\s+")
_COMMENT = re.compile(r"(?:^|\s)#")
_NUMBERS = re.compile(r'(?<!\s)(?:\s++"?[-+]?(?:[.0-9][-+.,0-9e]*+|nan|inf)"?)++$', re.IGNORECASE)
_LONGEST_LINE = 10_000


def _normalised(name: str) -> str:
    """A name in one form, since systems differ in their slashes and in how they compose accents."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


class _PhotoNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._similar = {_normalised(name): name for name in sorted(self._exact)}

    def find(self, written: str) -> str | None:
        return written if written in self._exact else self._similar.get(_normalised(written.strip('"')))

    def pair(self, line: str) -> tuple[str, str] | None:
        """The two photos that a line names, or None for a comment or a blank line.

        Names may hold spaces and '#', so every way to split the line is tried against the folder's names.
        """
        cuts = [line[: mark.start()].strip() for mark in _COMMENT.finditer(line)]
        # Numbers after the names, such as a score, are ignored, as COLMAP ignores them.
        for text in (form for cut in (line, *reversed(cuts)) for form in (cut, _NUMBERS.sub("", cut))):
            splits = [(text[: gap.start()], text[gap.end() :]) for gap in _GAP.finditer(text)]
            found = [(a, b) for x, y in splits if (a := self.find(x)) and (b := self.find(y))]
            if len(found) > 1:
                raise ValueError("the line can be read in several ways; put each name in double quotes")
            if found:
                return found[0]
        if not text:
            return None
        known = [(x, y) for x, y in splits if self.find(x) or self.find(y)] or splits
        if not known:
            raise ValueError(f"expected two names, not {text!r}")
        raise ValueError(f"the folder has no photo {next(x for x in known[0] if not self.find(x))!r}")


def read_pairs(path: Path, names: Iterable[str]) -> list[tuple[str, str]]:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # by the byte-order mark, if there is one
    except FileNotFoundError:
        raise FileNotFoundError(
            f"pairs must be {', '.join(MODES)} or a file, and there is no file {path}"
        ) from None
    except UnicodeDecodeError as error:
        number = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: this is not UTF-8; save the file as UTF-8") from None
    known, pairs = _PhotoNames(names), []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            if len(line) > _LONGEST_LINE:
                raise ValueError(f"the line has over {_LONGEST_LINE:,} characters")
            pair = known.pair(line.strip())
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        pairs += [pair] if pair else []
    if not pairs:
        raise ValueError(f"{path} names no pairs")
    return pairs
