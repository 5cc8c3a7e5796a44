"""The commands and their options. Each imports what it needs as it runs, to keep the others quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tensight import __version__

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


class Extractor(StrEnum):
    SIFT = "sift"
    SUPERPOINT = "superpoint"
    ALIKE = "alike"


class Geometry(StrEnum):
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
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    extractor: Annotated[
        Extractor, typer.Option(metavar="NAME", help="sift, or with --weights, superpoint or alike.")
    ] = Extractor.SIFT,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="The extractor's safetensors or .pth file, folder, or Hugging Face hub name.",
        ),
    ] = None,
    max_keypoints: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep only each photo's N strongest keypoints.")
    ] = None,
    ratio: Annotated[
        float | None,
        typer.Option(
            callback=_check_ratio,
            metavar="R",
            help="Lowe's ratio: lower keeps fewer, surer matches. The default is 0.8 for sift, otherwise 0.9.",
        ),
    ] = None,
    geometry: Annotated[
        Geometry,
        typer.Option(
            metavar="KIND",
            help="What to verify the matches against: fundamental for any rigid scene, homography for a plane "
            "or a panorama, or none.",
        ),
    ] = Geometry.FUNDAMENTAL,
    threshold: Annotated[
        float | None,
        typer.Option(
            callback=_check_threshold,
            metavar="PX",
            help="An inlier's largest error in pixels. The default is 1, or 3 for a homography.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the search for the geometry.")] = 0,
) -> None:
    """Find the points that two photos have in common, and the geometry that relates them."""
    from tensight.cli import files, report
    from tensight.cli.job import Stopwatch, match_photos

    if (extractor is Extractor.SIFT) != (weights is None):
        problem = "needs --weights" if weights is None else "takes no --weights"
        raise typer.BadParameter(f"{extractor.value} {problem}", param_hint="--extractor")
    files.check_outputs(photos=[first, second], plot=plot, output=output)
    watch = Stopwatch()
    with watch.timing("read"):
        photos = files.read_photo(first), files.read_photo(second)
    kind = None if geometry is Geometry.NONE else geometry.value
    job = match_photos(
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
        files.save_matches(output, job.matches)
    if plot is not None:
        inliers = None if kind is None else job.matches.inliers
        files.save_plot(
            plot, photos, job.matches.points0, job.matches.points1, inliers, ("inliers", "outliers")
        )
    print(report.as_json(job, plot, output) if as_json else report.as_text(job, plot, output))


@app.command()
def demo(device: DeviceOption = "auto", plot: PlotOption = None) -> None:
    """Match a sample stereo pair and check the result against its true disparity."""
    from tensight.cli import files, report, stereo
    from tensight.cli.job import Stopwatch, match_photos

    files.check_outputs(photos=[], plot=plot, output=None)
    watch = Stopwatch()
    with watch.timing("read"):
        photos, disparity = stereo.load_sample()
    job = match_photos(photos, device, watch)
    points0, points1, inliers = job.matches.points0, job.matches.points1, job.matches.inliers
    score = stereo.score(points0, points1, disparity)
    verified = stereo.score(points0[inliers], points1[inliers], disparity)
    if plot is not None:
        files.save_plot(plot, photos, score.points0, score.points1, score.correct, ("right", "wrong"))
    accuracy = [f"Matches: {score.describe()}", f"Inliers: {verified.describe()}"]
    print(report.as_text(job, plot, output=None, accuracy=accuracy))


@app.command()
def devices() -> None:
    """List the devices that work and, for the others, why not and what to install."""
    from tensight.backends import survey

    statuses = survey()
    width = max(len(status.name) for status in statuses)
    for status in statuses:
        print(f"{status.name:<{width}}  {'ready' if status.usable else 'unavailable':<11}  {status.detail}")
