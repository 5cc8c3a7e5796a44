"""The commands and their options. Each imports what it needs as it runs, to keep the others quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tensight import __version__
from tensight.collection.api import MAX_KEYPOINTS
from tensight.startup import INTERRUPTED

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensight {__version__}")
        raise typer.Exit


def _check_ratio(ratio: float | None) -> float | None:
    if ratio is not None and not 0 < ratio <= 1:
        raise typer.BadParameter(f"must be above 0 and at most 1, not {ratio:g}")
    return ratio


def _check_threshold(threshold: float | None) -> float | None:
    if threshold is not None and not 0.001 <= threshold <= 1000:
        raise typer.BadParameter(f"must be from 0.001 to 1000 pixels, not {threshold:g}")
    return threshold


class ExtractorChoice(StrEnum):
    SIFT = "sift"
    SUPERPOINT = "superpoint"
    ALIKE = "alike"


class CamerasChoice(StrEnum):
    AUTO = "auto"
    SINGLE = "single"
    SEPARATE = "separate"


class GeometryChoice(StrEnum):
    FUNDAMENTAL = "fundamental"
    HOMOGRAPHY = "homography"
    NONE = "none"


DeviceOption = Annotated[
    str,
    typer.Option(metavar="NAME", help="auto, cuda, cuda:1, webgpu or cpu. 'tensight devices' lists them."),
]
PlotOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Draw the matches side by side in this PNG, JPEG, WebP or TIFF file."),
]

JsonOption = Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")]
ExtractorOption = Annotated[
    ExtractorChoice, typer.Option(metavar="NAME", help="sift, or with --weights, superpoint or alike.")
]
WeightsOption = Annotated[
    str | None,
    typer.Option(
        metavar="SOURCE", help="The extractor's safetensors or .pth file, folder, or Hugging Face hub name."
    ),
]
RatioOption = Annotated[
    float | None,
    typer.Option(
        callback=_check_ratio,
        metavar="R",
        help="Lowe's ratio: lower keeps fewer, surer matches. The default is 0.8 for sift, otherwise 0.9.",
    ),
]
SeedOption = Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the search for the geometry.")]


def _check_weights(extractor: ExtractorChoice, weights: str | None) -> None:
    if (extractor is ExtractorChoice.SIFT) != (weights is None):
        problem = "needs --weights" if weights is None else "takes no --weights"
        raise typer.BadParameter(f"{extractor.value} {problem}", param_hint="--extractor")


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Match photos on CUDA, WebGPU or the CPU."""


@app.command()
def match(
    first: Annotated[Path, typer.Argument(metavar="A", help="The first photo.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The second photo.")],
    device: DeviceOption = "auto",
    plot: PlotOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the matches in NumPy's .npz format."),
    ] = None,
    as_json: JsonOption = False,
    extractor: ExtractorOption = ExtractorChoice.SIFT,
    weights: WeightsOption = None,
    max_keypoints: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep only each photo's N strongest keypoints.")
    ] = None,
    ratio: RatioOption = None,
    geometry: Annotated[
        GeometryChoice,
        typer.Option(
            metavar="KIND",
            help="What to verify the matches against: fundamental for any rigid scene, homography for a plane "
            "or a panorama, or none.",
        ),
    ] = GeometryChoice.FUNDAMENTAL,
    threshold: Annotated[
        float | None,
        typer.Option(
            callback=_check_threshold,
            metavar="PX",
            help="An inlier's largest error in pixels. The default is 1, or 3 for a homography.",
        ),
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Find the points that two photos have in common, and the geometry that relates them."""
    from tensight.cli import files, report
    from tensight.cli.matching import Stopwatch, match_photos

    _check_weights(extractor, weights)
    files.check_outputs(photos=[first, second], plot=plot, output=output)
    watch = Stopwatch()
    with watch.timing("read"):
        photos = files.read_photo(first), files.read_photo(second)
    kind = None if geometry is GeometryChoice.NONE else geometry.value
    result = match_photos(
        photos,
        device,
        watch,
        extractor=extractor.value,
        weights=weights,
        max_keypoints=max_keypoints,
        ratio=ratio,
        geometry=kind,
        threshold=threshold,
        seed=seed,
    )
    if output is not None:
        files.save_matches(output, result.matches)
    if plot is not None:
        inliers = None if kind is None else result.matches.inliers
        files.save_plot(
            plot, photos, result.matches.points0, result.matches.points1, inliers, ("inliers", "outliers")
        )
    print(report.as_json(result, plot, output) if as_json else report.as_text(result, plot, output))


@app.command()
def collect(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The photos, in subfolders too.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for database.db.")
    ],
    pairs: Annotated[
        str,
        typer.Option(
            metavar="CHOICE", help="exhaustive, sequential, retrieval, or a file with two names a line."
        ),
    ] = "exhaustive",
    neighbours: Annotated[
        int, typer.Option(min=1, metavar="N", help="Partners of each photo, for sequential and retrieval.")
    ] = 20,
    retrieval_model: Annotated[
        str,
        typer.Option(metavar="SOURCE", help="The DINOv2 checkpoint for retrieval: a hub name or a folder."),
    ] = "facebook/dinov2-small",
    masks: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Holds a/b.jpg.png for a/b.jpg. Black is left out.")
    ] = None,
    max_size: Annotated[
        int, typer.Option(min=1, metavar="PX", help="Reduce a photo with a longer side to this.")
    ] = 3200,
    max_keypoints: Annotated[
        int,
        typer.Option(min=1, max=MAX_KEYPOINTS, metavar="N", help="Keep each photo's N strongest keypoints."),
    ] = 8192,
    cameras: Annotated[
        CamerasChoice,
        typer.Option(
            metavar="KIND", help="Which photos share a camera: auto, single for all of a size, or separate."
        ),
    ] = CamerasChoice.AUTO,
    extractor: ExtractorOption = ExtractorChoice.SIFT,
    weights: WeightsOption = None,
    ratio: RatioOption = None,
    threshold: Annotated[
        float,
        typer.Option(callback=_check_threshold, metavar="PX", help="An inlier's largest error in pixels."),
    ] = 4.0,
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Start N Dask workers here, each with its own GPU.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Match a folder of photos into a database for COLMAP. Run it again to continue, or to add photos."""
    from tensight import collection
    from tensight.cli import progress, summary

    _check_weights(extractor, weights)
    if scheduler is not None and workers is not None:
        raise typer.BadParameter(
            "it starts a cluster, so it cannot go with --scheduler", param_hint="--workers"
        )
    try:
        with progress.shown() as report:
            done = collection.collect(
                folder, output, pairs=pairs, neighbours=neighbours, retrieval_model=retrieval_model,
                extractor=extractor.value, weights=weights, masks=masks, max_size=max_size,
                max_keypoints=max_keypoints, cameras=cameras.value, ratio=ratio, threshold=threshold,
                seed=seed, device=device, scheduler=scheduler, workers=workers, progress=report,
            )  # fmt: skip
    except KeyboardInterrupt:
        typer.echo("tensight: stopped; run the same command to continue", err=True)
        raise typer.Exit(INTERRUPTED) from None
    print(summary.as_json(done) if as_json else summary.as_text(done))


@app.command()
def demo(device: DeviceOption = "auto", plot: PlotOption = None) -> None:
    """Match a sample stereo pair and check the result against its true disparity."""
    from tensight.cli import files, report, stereo
    from tensight.cli.matching import Stopwatch, match_photos

    files.check_outputs(photos=[], plot=plot, output=None)
    watch = Stopwatch()
    with watch.timing("read"):
        photos, disparity = stereo.load_sample()
    result = match_photos(photos, device, watch)
    points0, points1, inliers = result.matches.points0, result.matches.points1, result.matches.inliers
    score = stereo.score(points0, points1, disparity)
    verified = stereo.score(points0[inliers], points1[inliers], disparity)
    if plot is not None:
        files.save_plot(plot, photos, score.points0, score.points1, score.correct, ("right", "wrong"))
    accuracy = [f"Matches: {score.describe()}", f"Inliers: {verified.describe()}"]
    print(report.as_text(result, plot, output=None, accuracy=accuracy))


@app.command()
def devices() -> None:
    """List the devices that work and, for the others, why not and what to install."""
    from tensight.backends import survey

    statuses = survey()
    width = max(len(status.name) for status in statuses)
    for status in statuses:
        print(f"{status.name:<{width}}  {'ready' if status.usable else 'unavailable':<11}  {status.detail}")
