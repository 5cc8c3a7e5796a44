"""Rows for ALIKED and LightGlue against kornia: their speed, and how many hard pairs they solve.

TENSIGHT_TEST_LIGHTGLUE names aliked_lightglue.pth. Every timed contestant starts from arrays on its device.
"""

import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tensight as ts
from benchmarks.machine import native_device
from benchmarks.ops.quality import data_folder, magsac
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait, seconds_of_each

KEYPOINTS = 2048
SOLVED_PIXELS = 5


def rows(device: Device) -> Iterator[Row]:
    extraction = {"cpu": Target(5, 12), "cuda": Target(4, 10)}.get(device.kind)
    matching = {"cpu": Target(1.4, 2.5), "cuda": Target(3, 8)}.get(device.kind)
    yield Row("ALIKED-n16, 800x600, 2,048 keypoints", partial(_extraction, device), target=extraction)
    yield Row(
        "ALIKED-n16, a new size at every call",
        partial(_new_sizes, device),
        target=extraction,
        times_itself=True,
    )
    yield Row("LightGlue, one pair of 2,048 keypoints", partial(_matching, device), target=matching)
    yield Row(
        "LightGlue, a new pair at every call", partial(_new_pairs, device), target=matching, times_itself=True
    )
    if device.kind == "cuda":
        target = Target(600, 1500, absolute=True)
        yield Row(
            "LightGlue in collect, pairs a second", partial(_collection, device), target=target, unit="count"
        )
    yield Row(
        "hard pairs solved, of 14", partial(_hard, device), target=Target(10, 12, absolute=True), unit="count"
    )


def _aliked_path() -> Path:
    return data_folder("hard").parents[1] / "models" / "aliked-n16.pth"


def _lightglue_path() -> str:
    if "TENSIGHT_TEST_LIGHTGLUE" not in os.environ:
        raise CannotRunError("TENSIGHT_TEST_LIGHTGLUE does not name aliked_lightglue.pth")
    return os.environ["TENSIGHT_TEST_LIGHTGLUE"]


def _options(device: Device) -> dict[str, Any]:
    return {
        "extractor": "aliked",
        "weights": _aliked_path(),
        "max_keypoints": KEYPOINTS,
        "device": str(device),
    }


def _read(path: Path) -> np.ndarray:
    with Image.open(path) as photo:
        return np.array(photo.convert("RGB"))


def _settled(call: Callable[[], Any], device: Device) -> Callable[[], Any]:
    """On CUDA, sizes that recur become graphs after some dozens of calls."""
    for _ in range(60 if device.kind == "cuda" else 0):
        call()
    return call


def _kornia(name: str, weights: str | Path, native: str, *args: Any, **options: Any) -> Any:
    try:
        import kornia.feature
        import torch
    except ModuleNotFoundError as error:
        raise CannotRunError(f"{error.name} is not installed") from None
    model, tensors = getattr(kornia.feature, name)(*args, **options), ts.nn.load_weights(weights)
    model.load_state_dict({key: torch.tensor(tensors[key]) for key in tensors}, strict=False)
    return model.eval().requires_grad_(False).to(native)


def _waited(call: Callable[[], Any], native: str) -> Callable[[], Any]:
    import torch

    wait = (lambda: None) if native == "cpu" else device_wait(native)

    @torch.inference_mode()
    def waited() -> Any:
        found = call()
        wait()
        return found

    return waited


def _kornia_extractor(
    native: str, is_exact: bool = True, is_compiled: bool = False, tunes: bool = True
) -> Callable[[Any], Any]:
    """It takes a uint8 (H, W, 3) tensor. Unless `is_exact`, convolutions use TF32, as they do by default."""
    model = _kornia("ALIKED", _aliked_path(), native, "aliked-n16", max_num_keypoints=KEYPOINTS)
    import torch

    model = torch.compile(model) if is_compiled else model

    def extract(image: Any) -> Any:
        with torch.backends.cudnn.flags(enabled=True, benchmark=tunes, allow_tf32=not is_exact):
            return model(image.permute(2, 0, 1)[None] / 255)[0]

    return extract


def _extraction(device: Device) -> Contest:
    pixels, native = _read(sorted((data_folder("castle") / "images").iterdir())[2]), native_device(device)
    pixels = np.array(Image.fromarray(pixels).resize((800, 600), Image.Resampling.LANCZOS))

    def peer(place: str, **options: bool) -> Contestant:
        extract = _kornia_extractor(place, **options)
        import torch

        return Contestant(_waited(partial(extract, torch.from_numpy(pixels).to(place)), place))

    def check(found: Any) -> str:
        expected = peer(native or "cpu").call()
        gaps = np.linalg.norm(expected.keypoints.cpu().numpy()[:, None] - np.asarray(found.keypoints), axis=2)
        near = gaps.min(axis=1) < 0.05
        require(near.mean() >= 0.99, f"only {near.mean():.1%} of kornia's keypoints were found")
        cosine = (
            (np.asarray(found.descriptors)[gaps.argmin(axis=1)] * expected.descriptors.cpu().numpy())
            .sum(axis=1)[near]
            .min()
        )
        require(cosine > 0.999, f"a descriptor's cosine with kornia's is {cosine:.5f}")
        return f"{near.mean():.1%} of kornia's {len(near):,} keypoints, least cosine {cosine:.6f}"

    peers = {"kornia": partial(peer, native)} if native else {}
    if native not in (None, "cpu"):
        peers["kornia, TF32"] = partial(peer, native, is_exact=False)
        peers["kornia, TF32, compiled"] = partial(peer, native, is_exact=False, is_compiled=True)
    ours = partial(ts.vision.extract, ts.asarray(pixels, device=str(device)), **_options(device))
    return Contest(Contestant(_settled(ours, device), check), peers)


def _new_sizes(device: Device) -> Contest:
    """The median over 20 crops of about 800x600, after 30 others."""
    pixels, native = _read(sorted((data_folder("castle") / "images").iterdir())[2]), native_device(device)
    sizes = np.random.default_rng(0).integers((500, 650), (682, 1024), (50, 2))
    crops = [pixels[:height, :width].copy() for height, width in sizes]

    def contestant(calls: list[Callable[[], Any]], wait: Callable[[], None]) -> Contestant:
        seconds_of_each(calls[:30], wait)
        return Contestant(lambda: statistics.median(seconds_of_each(calls[30:], wait)))

    def peer() -> Contestant:
        extract = _kornia_extractor(native, is_exact=False, tunes=False)
        import torch

        calls = [_waited(partial(extract, torch.from_numpy(crop).to(native)), native) for crop in crops]
        return contestant(calls, lambda: None)

    ours = [
        partial(ts.vision.extract, ts.asarray(crop, device=str(device)), **_options(device)) for crop in crops
    ]
    return Contest(contestant(ours, device.synchronize), {"kornia": peer} if native else {})


def _kornia_input(native: str, pair: list[Any]) -> dict[str, Any]:
    import torch

    def arrays(features: Any) -> dict[str, Any]:
        names = ("keypoints", "descriptors", "image_size")
        return {
            name: torch.tensor(np.asarray(getattr(features, name)), device=native)[None] for name in names
        }

    return {f"image{side}": arrays(features) for side, features in enumerate(pair)}


def _matching(device: Device) -> Contest:
    """Two photos of the castle that are four apart."""
    native, photos = native_device(device), sorted((data_folder("castle") / "images").iterdir())
    pair = [ts.vision.extract(photos[number], **_options(device)) for number in (2, 6)]

    def peer(place: str, is_compiled: bool = False, **options: Any) -> Contestant:
        model = _kornia("LightGlue", _lightglue_path(), place, None, input_dim=128, **options)
        if is_compiled:
            model.compile(static_lengths=[KEYPOINTS])
        return Contestant(_waited(partial(model, _kornia_input(place, pair)), place))

    def check(found: Any) -> str:
        expected = peer("cpu").call()
        ours, theirs = (set(map(tuple, rows.tolist())) for rows in (found.indices, expected["matches"][0]))
        share = len(ours & theirs) / len(ours | theirs)
        require(share >= 0.98, f"only {share:.1%} of the matches are common to kornia's")
        return f"{share:.1%} of {len(theirs):,} matches in common, {expected['stop']} layers"

    peers = {"kornia": partial(peer, native)} if native else {}
    if native not in (None, "cpu"):
        peers["kornia, float16"] = partial(peer, native, mp=True)
        peers["kornia, float16, no pruning"] = partial(peer, native, mp=True, width_confidence=-1)
        peers["kornia, float16, compiled"] = partial(peer, native, True, mp=True, width_confidence=-1)
    options = {"matcher": "lightglue", "matcher_weights": _lightglue_path(), "geometry": None}
    return Contest(
        Contestant(_settled(partial(ts.vision.match_features, *pair, **options), device), check), peers
    )


def _new_pairs(device: Device) -> Contest:
    """The median over the castle's photos and their second neighbours, after their first. Pruning varies the sizes."""
    native, photos = native_device(device), sorted((data_folder("castle") / "images").iterdir())
    features = [
        ts.vision.extract(photo, **_options(device)) for photo in photos[: 7 if native == "cpu" else None]
    ]
    first, second = (list(zip(features, features[gap:], strict=False)) for gap in (1, 2))

    def contestant(call: Callable[[Any], Callable[[], Any]], wait: Callable[[], None]) -> Contestant:
        seconds_of_each(map(call, first), wait)
        return Contestant(lambda: statistics.median(seconds_of_each(list(map(call, second)), wait)))

    def peer(**options: Any) -> Contestant:
        model = _kornia("LightGlue", _lightglue_path(), native, None, input_dim=128, **options)
        return contestant(
            lambda pair: _waited(partial(model, _kornia_input(native, pair)), native), lambda: None
        )

    peers = {"kornia": peer} if native else {}
    if native not in (None, "cpu"):
        peers["kornia, float16, no pruning"] = partial(peer, mp=True, width_confidence=-1)
    options = {"matcher": "lightglue", "matcher_weights": _lightglue_path(), "geometry": None}
    return Contest(
        contestant(lambda pair: partial(ts.vision.match_features, *pair, **options), device.synchronize),
        peers,
    )


def _collection(device: Device) -> Contest:
    """All 435 pairs of the castle and the fountain, with their verification and their writing."""

    def rate() -> float:
        with tempfile.TemporaryDirectory() as folder:
            (photos := Path(folder, "photos")).mkdir()
            scenes = (sorted((data_folder(scene) / "images").iterdir()) for scene in ("castle", "fountain"))
            for number, photo in enumerate(itertools.chain(*scenes)):
                (photos / f"{number}{photo.suffix}").symlink_to(photo)
            options = {"matcher": "lightglue", "matcher_weights": _lightglue_path(), **_options(device)}
            summary = ts.collect(photos, Path(folder, "out"), **options)
        require(summary.verified > 100, f"only {summary.verified} pairs were verified")
        return summary.matched / summary.seconds["match"]

    rate()  # compiles
    return Contest(Contestant(rate))


def epipolar_error(matrix: np.ndarray | None, labelled: np.ndarray) -> float:
    """The median over true matches (x0, y0, x1, y1) of their mean distance from the two epipolar lines."""
    if matrix is None:
        return np.inf
    first, second = (np.c_[points, np.ones(len(points))] for points in np.hsplit(labelled, 2))
    lines = first @ matrix.T, second @ matrix
    residuals = abs((lines[0] * second).sum(axis=1))
    return float(np.median(sum(residuals / np.hypot(*line.T[:2]) for line in lines) / 2))


def _hard(device: Device) -> Contest:
    def solved(find: Callable[[Path, Path], np.ndarray | None]) -> Contestant:
        @cache
        def count() -> int:
            pairs = sorted(data_folder("hard").glob("*/points.txt"))
            models = (find(path.with_name("0.jpg"), path.with_name("1.jpg")) for path in pairs)
            return sum(
                epipolar_error(model, np.loadtxt(path)) < SOLVED_PIXELS
                for model, path in zip(models, pairs, strict=True)
            )

        return Contestant(count)

    def ours(*paths: Path) -> np.ndarray | None:
        return ts.vision.match_images(
            *paths, matcher="lightglue", matcher_weights=_lightglue_path(), **_options(device)
        ).model

    def peer() -> Contestant:
        place = native_device(device) or "cpu"
        extract, model = (
            _kornia_extractor(place),
            _kornia("LightGlue", _lightglue_path(), place, None, input_dim=128),
        )
        import torch

        def find(*paths: Path) -> np.ndarray | None:
            given = {}
            for side, pixels in enumerate(map(_read, paths)):
                found, size = (
                    extract(torch.from_numpy(pixels).to(place)),
                    torch.tensor([pixels.shape[1::-1]], device=place),
                )
                given[f"image{side}"] = {
                    "keypoints": found.keypoints[None],
                    "descriptors": found.descriptors[None],
                    "image_size": size,
                }
            matches = model(given)["matches"][0].T
            points = (
                side["keypoints"][0, rows].cpu().numpy()
                for side, rows in zip(given.values(), matches, strict=True)
            )
            return magsac("fundamental", *points, confidence=0.9999, maxIters=100_000)

        return solved(find)

    return Contest(solved(ours), {"kornia with USAC_MAGSAC": peer})
