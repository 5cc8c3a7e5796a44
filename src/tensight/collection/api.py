"""`collect`, and the checks of its arguments."""

import os
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Literal, TypeAlias

from tensight.backends import Device, get_device
from tensight.collection.summary import Progress, Summary
from tensight.geometry.camera import PARAMETERS, Camera
from tensight.geometry.fitting import check_options
from tensight.geometry.models import FUNDAMENTAL
from tensight.vision.features import Extractor, default_ratio, prepare_extractor
from tensight.vision.matchers import MatcherName, prepare_matcher

AnyPath: TypeAlias = str | os.PathLike[str]

MAX_KEYPOINTS = 65_536
DEFAULT_MAPPER = "incremental"


def _checked_camera(model: str, params: Sequence[float] | str | None) -> tuple[str, tuple[float, ...] | None]:
    if params is None:
        if not (isinstance(model, str) and model.upper() in PARAMETERS):
            raise ValueError(f"collect: camera_model must be one of {', '.join(PARAMETERS)}, not {model!r}")
        return model.upper(), None
    try:
        camera = Camera(
            model, 1, 1, [float(x) for x in params.split(",")] if isinstance(params, str) else params
        )
    except ValueError as error:
        raise ValueError(
            f"collect: camera_model and camera_params: {str(error).removeprefix('Camera: ')}"
        ) from None
    return camera.model, camera.params


def collect(
    folder: AnyPath,
    output: AnyPath,
    *,
    pairs: AnyPath = "exhaustive",
    neighbours: int = 20,
    retrieval_model: AnyPath = "facebook/dinov2-small",
    extractor: Extractor = "sift",
    weights: AnyPath | None = None,
    matcher: MatcherName = "nearest",
    matcher_weights: AnyPath | None = None,
    masks: AnyPath | None = None,
    max_size: int | None = None,
    max_keypoints: int | None = None,
    contrast: float | None = None,
    cameras: Literal["auto", "single", "separate"] = "auto",
    camera_model: str = "SIMPLE_RADIAL",
    camera_params: Sequence[float] | str | None = None,
    ratio: float | None = None,
    threshold: float = 4.0,
    seed: int = 0,
    map: bool | Literal["incremental", "global"] = False,
    device: str | Device = "auto",
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Extract, match and verify the photos under `folder`, into `output`/database.db for COLMAP's mapper.

    Work that the database already holds is not repeated, so a run that was stopped continues when called again.

    Args:
        folder: The photos, in subfolders too.
        output: The folder for database.db. It is made if it is missing.
        pairs: "exhaustive"; "sequential", by name; "retrieval", by appearance; "spatial", by GPS; or a file
            with two names a line.
        neighbours: How many photos each is paired with, for "sequential", "retrieval" and "spatial".
        retrieval_model: The DINOv2 checkpoint for "retrieval": a hub name or a folder.
        extractor: "sift", "aliked", "superpoint", "alike", or your own, as in `ts.vision.extract`.
        weights, contrast: As in `ts.vision.extract`.
        matcher, matcher_weights: "nearest" or "lightglue", and its weights, as in `ts.vision.match_images`.
        masks: A folder with a mask for each photo: a/b.jpg.png for a/b.jpg. Black pixels get no keypoints.
        max_size: A photo with a longer side is reduced to this for extraction. None is 3,200, or 1,600 for "aliked".
        max_keypoints: Keep each photo's strongest. None is 8,192, or 4,096 for "aliked".
        cameras: Which photos share a camera: "auto"; "single", for all of one size; or "separate", for none.
        camera_model: One of COLMAP's, as in `ts.vision.Camera`.
        camera_params: Its parameters, if they are known, as numbers or as text with commas. As in COLMAP, the first
            pixel's centre is (0.5, 0.5).
        ratio: Lowe's ratio, for "nearest"; None for the extractor's own.
        threshold: An inlier's largest distance from the pair's fundamental matrix, in the photos' own pixels.
        seed: Seeds the search for each geometry, and the mapper.
        map: Go on to a reconstruction in `output`/sparse, through pycolmap. It may name the mapper.
        device: Where to work. On a cluster, each worker takes its own device of this kind.
        scheduler: The address of a Dask scheduler to run on.
        workers: Start a Dask cluster with this many workers on this machine.
        progress: Called with a stage's name, how much of it is done, and its total.

    Returns:
        A `Summary` of what the database holds, and of what this run did.

    >>> import pathlib, PIL.Image
    >>> pathlib.Path("photos").mkdir()
    >>> scene = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 30), np.uint8)).resize((150, 150))
    >>> for left in (0, 20):
    ...     scene.crop((left, 0, left + 130, 150)).save(f"photos/{left}.png")
    >>> summary = ts.collect("photos", "out", device="cpu")
    >>> summary.photos, summary.pairs, summary.verified
    (2, 1, 1)
    """
    # These import SQLite and more, which `import tensight` should not wait for.
    from tensight.collection.pairs import Pairing
    from tensight.collection.run import CollectionRun, open_runner
    from tensight.collection.settings import RunConfig, Settings, probed
    from tensight.vision.sift.contrast import CONTRAST

    function = None if isinstance(extractor, str) else extractor
    prepared = prepare_extractor(extractor, weights, contrast)
    if map not in (False, True, "incremental", "global"):
        raise ValueError(f'collect: map must be True, False, "incremental" or "global", not {map!r}')
    model, params = _checked_camera(camera_model, camera_params)
    if max_size is None:
        max_size = prepared.max_size or 3200
    if max_keypoints is None:
        max_keypoints = 4096 if extractor == "aliked" else 8192
    counts = {"neighbours": neighbours, "max_size": max_size, "max_keypoints": max_keypoints}
    for name, count in (counts | ({} if workers is None else {"workers": workers})).items():
        if not (isinstance(count, Integral) and count > 0):
            raise ValueError(f"collect: {name} must be a positive integer, not {count!r}")
    if max_keypoints > MAX_KEYPOINTS:
        raise ValueError(f"collect: max_keypoints can be at most {MAX_KEYPOINTS:,}, not {max_keypoints:,}")
    if cameras not in ("auto", "single", "separate"):
        raise ValueError(f'collect: cameras must be "auto", "single" or "separate", not {cameras!r}')
    if scheduler is not None and workers is not None:
        raise ValueError("collect: give a scheduler to join or workers to start, not both")
    if ratio is not None and not (isinstance(ratio, Real) and 0 < float(ratio) <= 1):
        raise ValueError(f"collect: ratio must be above 0 and at most 1, not {ratio!r}")
    geometry = check_options("collect", FUNDAMENTAL, threshold, seed)
    lightglue = prepare_matcher("collect", prepared.name, matcher, matcher_weights, ratio).network
    if function is not None:
        prepared = probed(prepared, get_device(device))
    if lightglue is not None:
        lightglue.check("collect", prepared.width, max_keypoints)
    settings = Settings(
        extractor=prepared.name,
        weights=prepared.digest,
        masks=masks is not None,
        max_size=int(max_size),
        max_keypoints=int(max_keypoints),
        ratio=default_ratio(prepared.name) if ratio is None else float(ratio),
        threshold=geometry.threshold,
        seed=geometry.seed,
        contrast=None if contrast is None or contrast == CONTRAST else float(contrast),
        lightglue=None if lightglue is None else lightglue.digest,
        camera_model=model,
        camera_params=params,
    )
    pairing = Pairing(pairs, int(neighbours), os.fspath(retrieval_model))
    first, second = (None if path is None else os.fspath(path) for path in (weights, matcher_weights))
    config = RunConfig(settings, first, second, function, run_id=os.urandom(16).hex())
    mapper = DEFAULT_MAPPER if map is True else map or None
    run = CollectionRun(
        Path(folder), None if masks is None else Path(masks), Path(output), config, pairing, cameras, mapper
    )
    return run.execute(open_runner(device, scheduler, workers, config), progress or (lambda *_: None))
