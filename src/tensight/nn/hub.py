"""Published files of weights, from the Hugging Face hub."""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple


class HubFile(NamedTuple):
    repository: str
    name: str
    sha256: str | None
    """Of the authors' file. None if it is not pinned."""


def _kept_if_intact(path: str, file: HubFile) -> bool:
    """A copy with another digest is deleted, or the hub's client would give it again."""
    with Path(path).open("rb") as contents:
        if file.sha256 in (None, hashlib.file_digest(contents, "sha256").hexdigest()):
            return True
    for each in Path(path).resolve(), Path(path):  # the cache's entry is most often a link to the contents
        each.unlink(missing_ok=True)
    return False


@cache
def fetch(file: HubFile, keyword: str) -> str:
    """The file's path in the hub's cache. The hub is asked only if no intact copy is there.

    `keyword` is the argument by which a user can pass the file instead.
    """
    from huggingface_hub import constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils import are_progress_bars_disabled

    cached = try_to_load_from_cache(file.repository, file.name)
    if isinstance(cached, str) and _kept_if_intact(cached, file):
        return cached
    advice = f"pass its path as --{keyword.replace('_', '-')}, or in Python as {keyword}="
    # The hub's own bar shows only on a terminal.
    if not (constants.HF_HUB_OFFLINE or are_progress_bars_disabled()):
        print(
            f"downloading {file.repository}/{file.name}, which later runs reuse", file=sys.stderr, flush=True
        )
    try:
        path = str(hf_hub_download(file.repository, file.name))
    except Exception as error:  # the hub's client also raises those of its HTTP library, which varies
        cause = error.__cause__ or error
        # The client writes "None" where the server gave no message.
        line = str(cause).strip().partition("\n")[0].rstrip(".").removesuffix(": None")
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else line or repr(cause)
        if isinstance(cached, str):
            reason += "; the cached copy was damaged"
        raise FileNotFoundError(
            f"cannot download {file.name} ({reason}). Fetch "
            f"{hf_hub_url(file.repository, file.name)} on another machine, and {advice}"
        ) from error
    if not _kept_if_intact(path, file):
        raise OSError(
            f"the hub's {file.repository}/{file.name} is not the authors' file, whose SHA-256 is {file.sha256}. "
            f"Get that file, and {advice}"
        )
    return path
