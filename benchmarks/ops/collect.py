"""Rows for a folder of photos to a COLMAP database."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.ops.quality import data_folder
from benchmarks.processes import python, scratch_folder, with_peak_bytes
from benchmarks.row import Contest, Contestant, Device, Row, Target, require

FOUNTAIN_KEYPOINTS = 8949  # what pycolmap finds in a photo, on average

PYCOLMAP = """
import pycolmap
pycolmap.extract_features({database!r}, {photos!r}, device=pycolmap.Device.cpu)
pycolmap.match_exhaustive({database!r}, device=pycolmap.Device.cpu)
"""

SCALING = """
import json, sys, tempfile
import tensight as ts
for photos in {folders!r}:  # the first loads the kernels
    with tempfile.TemporaryDirectory() as output:
        done = ts.collect(photos, output, **{options!r})
pool = sys.modules["cupy"].get_default_memory_pool().total_bytes() if "cuda" in done.device else 0
print(json.dumps(done._asdict() | dict(database=None, pool=pool)))
"""


def rows(device: Device) -> Iterator[Row]:
    on_cpu = device.kind == "cpu"
    target = Target(5, 8) if on_cpu else None
    yield Row("`tensight collect`, the fountain's 11 photos", partial(_fountain, device), target=target)
    keypoints, neighbours = (1024, 20) if on_cpu else (4096, 50)
    for count in (100, 1000):
        name = f"{count:,} photos of {keypoints:,} keypoints, each with the next {neighbours}"
        run = cache(partial(_scaling, str(device), count, keypoints, neighbours))
        target = Target(2000, 10_000, absolute=True) if device.kind == "cuda" else None
        yield Row(f"{name}: pairs a second", partial(_rate, run), target=target, unit="count")
        yield Row(f"{name}: peak host memory", partial(_memory, run), unit="bytes")
    if device.kind == "cuda":
        run = cache(partial(_large, str(device), 132, "sequential"))
        yield Row(
            "12-megapixel JPEGs: photos a second",
            partial(_photo_rate, run),
            None,
            Target(100, 250, True),
            "count",
        )
        run = cache(partial(_large, str(device), 44, "exhaustive"))
        name = "44 photos of 8,192 keypoints, each with all: pairs a second"
        yield Row(name, partial(_rate, run), target=Target(5000, 10_000, absolute=True), unit="count")


def _fountain(device: Device) -> Contest:
    photos = str(data_folder("fountain") / "images")

    def ours() -> Path:
        output = scratch_folder()
        options = "--max-keypoints", str(FOUNTAIN_KEYPOINTS), "--device", str(device)
        python("-m", "tensight", "collect", photos, "-o", str(output), *options)
        return output / "database.db"

    def theirs() -> Path:
        database = scratch_folder() / "database.db"
        python("-c", PYCOLMAP.format(database=str(database), photos=photos))
        return database

    peers = {"pycolmap": lambda: Contestant(theirs, _describe)} if device.kind == "cpu" else {}
    return Contest(Contestant(ours, _describe), peers)


def _describe(database: Path) -> str:
    with closing(sqlite3.connect(database)) as db:
        (keypoints,) = db.execute("SELECT avg(rows) FROM keypoints").fetchone()
        (inliers,) = db.execute("SELECT sum(rows) FROM two_view_geometries").fetchone()
    require(inliers > 60_000, f"only {inliers} inliers")
    return f"{keypoints:,.0f} keypoints a photo, {inliers:,} inliers"


@cache
def _noise(size: tuple[int, int]) -> Image.Image:
    return Image.effect_noise(size, 40).convert("RGB")


@cache
def _photos(count: int, size: tuple[int, int] = (960, 640)) -> Path:
    """The fountain's photos in turn, each turned and cropped a little, so that nearly every pair overlaps."""
    originals = [Image.open(path).copy() for path in sorted((data_folder("fountain") / "images").iterdir())]
    folder = scratch_folder()

    def write(number: int) -> None:
        angle, left, top = np.random.default_rng(number).uniform([-5, 0, 0], [5, 64, 42])
        turned = originals[number % len(originals)].rotate(angle, Image.Resampling.BICUBIC)
        photo = turned.crop((int(left), int(top), int(left) + 960, int(top) + 640))
        if size != photo.size:  # with a sensor's noise, or the file would be too quick to decode
            photo = Image.blend(photo.resize(size, Image.Resampling.BILINEAR), _noise(size), 0.1)
        photo.save(folder / f"{number}.jpg", quality=92)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))
    return folder


def _scaling(device: str, count: int, keypoints: int, neighbours: int) -> dict:
    options = {"device": device, "max_keypoints": keypoints, "pairs": "sequential", "neighbours": neighbours}
    printed, peak = with_peak_bytes(
        SCALING.format(folders=[str(_photos(n)) for n in (20, count)], options=options)
    )
    return json.loads(printed) | {"peak": peak}


def _large(device: str, count: int, pairs: str) -> dict:
    folder = str(_photos(count, (4000, 3000)) if pairs == "sequential" else _photos(count, (1920, 1280)))
    options = {"device": device, "pairs": pairs, "neighbours": 1}
    return json.loads(python("-c", SCALING.format(folders=[folder] * 2, options=options)))


def _photo_rate(run: Callable[[], dict]) -> Contest:
    done = run()

    def check(_: float) -> None:
        require(done["verified"] > done["pairs"] / 2, f"only {done['verified']} pairs were verified")

    return Contest(Contestant(lambda: done["photos"] / done["seconds"]["extract"], check))


def _rate(run: Callable[[], dict]) -> Contest:
    done = run()

    def check(_: float) -> str:
        require(done["verified"] > done["pairs"] / 2, f"only {done['verified']} pairs were verified")
        photos = done["photos"] / done["seconds"]["extract"]
        return f"{done['verified']:,} of {done['pairs']:,} verified; extracted {photos:,.0f} photos a second"

    return Contest(Contestant(lambda: done["matched"] / done["seconds"]["match"], check))


def _memory(run: Callable[[], dict]) -> Contest:
    done = run()
    remark = f"{done['pool'] / 1e6:,.0f} MB on the GPU" if done["pool"] else None
    return Contest(Contestant(lambda: done["peak"], lambda _: remark))
