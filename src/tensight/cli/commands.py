"""The commands and their options. Each imports what it needs as it runs, to keep the others quick."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tensight import __version__
from tensight.collection.api import DEFAULT_MAPPER, MAX_KEYPOINTS
from tensight.startup import INTERRUPTED
from tensight.vision.features import DEFAULTS

_PATH, _COUNT = click.Path(path_type=Path, readable=False), click.IntRange(min=1)


def _option(*names: str, metavar: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, metavar=metavar, help=help, show_default=True, **settings)


def _check_ratio(_: click.Context, __: click.Parameter, ratio: float | None) -> float | None:
    if ratio is not None and not 0 < ratio <= 1:
        raise click.BadParameter(f"must be above 0 and at most 1, not {ratio:g}")
    return ratio


def _check_threshold(_: click.Context, __: click.Parameter, threshold: float | None) -> float | None:
    if threshold is not None and not 0.001 <= threshold <= 1000:
        raise click.BadParameter(f"must be from 0.001 to 1000 pixels, not {threshold:g}")
    return threshold


def _check_contrast(_: click.Context, __: click.Parameter, contrast: float | None) -> float | None:
    if contrast is not None and not 0 <= contrast < math.inf:
        raise click.BadParameter(f"must be 0 or more, not {contrast:g}")
    return contrast


_device = _option(
    "--device",
    default="auto",
    metavar="NAME",
    help="auto, cuda, cuda:1, webgpu or cpu. 'tensight devices' lists them.",
)
_plot = _option(
    "--plot",
    type=_PATH,
    metavar="FILE",
    help="Draw the matches side by side in this PNG, JPEG, WebP or TIFF file.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
_extractor = _option(
    "--extractor", type=click.Choice(list(DEFAULTS)), default="sift", metavar="NAME",
    help="sift; aliked; or with --weights, superpoint or alike.",
)  # fmt: skip
_weights = _option(
    "--weights",
    metavar="SOURCE",
    help="The extractor's safetensors or .pth file, folder, or Hugging Face hub name. aliked downloads its own.",
)
_matcher = _option(
    "--matcher", type=click.Choice(["nearest", "lightglue"]), default="nearest", metavar="NAME",
    help="nearest; or for aliked and superpoint, lightglue, which is slower and matches much harder pairs.",
)  # fmt: skip
_matcher_weights = _option(
    "--matcher-weights", metavar="SOURCE", help="LightGlue's weights, in place of downloading its authors'."
)
_contrast = _option(
    "--contrast", type=float, callback=_check_contrast, metavar="C",
    help="For sift: a keypoint's least contrast, as a share of the photo's own. Lower finds more. The default is 0.03.",
)  # fmt: skip
_ratio = _option(
    "--ratio", type=float, callback=_check_ratio, metavar="R",
    help="Lowe's ratio: lower keeps fewer, surer matches. The default is 0.8 for sift, otherwise 0.9.",
)  # fmt: skip
_seed = _option(
    "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Seeds the search for the geometry."
)


def _check_methods(options: dict[str, Any]) -> None:
    """Refuse options that the chosen extractor or matcher has no use for, and those that it lacks."""
    extractor, matcher = options["extractor"], options["matcher"]
    unused = {
        "extractor": "weights" if extractor == "sift" else "contrast",
        "matcher": "matcher_weights" if matcher == "nearest" else "ratio",
    }
    for method, name in unused.items():
        if options[name] is not None:
            problem = f"{options[method]} takes no --{name.replace('_', '-')}"
            raise click.BadParameter(problem, param_hint=f"--{method}")
    if extractor in ("superpoint", "alike") and options["weights"] is None:
        raise click.BadParameter(f"{extractor} needs --weights", param_hint="--extractor")
    if matcher == "lightglue" and extractor not in ("aliked", "superpoint"):
        raise click.BadParameter("lightglue needs --extractor aliked or superpoint", param_hint="--matcher")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="tensight %(version)s", help="Print the version.")
def app() -> None:
    """Match photos on CUDA, WebGPU or the CPU."""


@app.command()
@click.argument("first", type=_PATH, metavar="A")
@click.argument("second", type=_PATH, metavar="B")
@_device
@_plot
@_option("--output", "-o", type=_PATH, metavar="FILE", help="Save the matches in NumPy's .npz format.")
@_json
@_extractor
@_weights
@_matcher
@_matcher_weights
@_option("--max-keypoints", type=_COUNT, metavar="N", help="Keep only each photo's N strongest keypoints.")
@_option(
    "--max-size", type=_COUNT, metavar="PX",
    help="Reduce a photo with a longer side to this. The default is 1600 for aliked, 3200 for the other networks.",
)  # fmt: skip
@_contrast
@_ratio
@click.option(
    "--try-turns/--no-try-turns",
    default=True,
    help="If a network's features do not match, try B at each quarter turn.",
)
@click.option(
    "--refine/--no-refine", default=None,
    help="Align each match on the photos, to a fraction of a pixel. The default is to, except for sift.",
)  # fmt: skip
@_option(
    "--geometry", type=click.Choice(["fundamental", "homography", "none"]), default="fundamental", metavar="KIND",
    help="What to verify the matches against: fundamental for any rigid scene, homography for a plane or a panorama, "
    "or none.",
)  # fmt: skip
@_option(
    "--threshold", type=float, callback=_check_threshold, metavar="PX",
    help="An inlier's largest error in pixels. The default is 1, or 3 for a homography.",
)  # fmt: skip
@click.option(
    "--camera", "cameras", multiple=True, metavar="INTRINSICS",
    help="Also print the pose. F, or F,CX,CY, or FX,FY,CX,CY in pixels, or MODEL:PARAMS as in COLMAP. "
    "Give it twice if the cameras differ.",
)  # fmt: skip
@_seed
def match(
    first: Path, second: Path, device: str, plot: Path | None, output: Path | None, as_json: bool, geometry: str,
    cameras: tuple[str, ...], **options: Any,
) -> None:  # fmt: skip
    """Find the points that photos A and B have in common, and the geometry that relates them."""
    from tensight.cli import files, report
    from tensight.cli.matching import Stopwatch, match_photos

    _check_methods(options)
    if cameras:
        from tensight.cli import pose

        intrinsics = pose.parse(cameras)
    files.check_outputs(
        photos=[first, second],
        plot=plot,
        output=output,
        weights=[options["weights"], options["matcher_weights"]],
    )
    watch = Stopwatch()
    with watch.timing("read"):
        photos = files.read_photo(first), files.read_photo(second)
    kind = None if geometry == "none" else geometry
    result = match_photos(photos, device, watch, geometry=kind, **options)
    summary, lines, arrays = None, [], {}
    if cameras:
        with watch.timing("pose"):
            found = pose.estimate(result, intrinsics, options["seed"])
        summary, lines = pose.summary(found), pose.describe(found)
        arrays = {"rotation": found.rotation, "translation": found.translation, "pose_inliers": found.inliers}
    if output is not None:
        files.save_matches(output, result.matches, arrays)
    if plot is not None:
        inliers = None if kind is None else result.matches.inliers
        files.save_plot(
            plot, photos, result.matches.points0, result.matches.points1, inliers, ("inliers", "outliers")
        )
    if as_json:
        print(report.as_json(result, plot, output, summary))
    else:
        print(report.as_text(result, plot, output, pose=lines))


@app.command()
@click.argument("folder", type=_PATH)
@_option("--output", "-o", type=_PATH, required=True, metavar="OUT", help="The folder for database.db.")
@_option(
    "--pairs", default="exhaustive", metavar="CHOICE",
    help="exhaustive, sequential, retrieval, spatial (by GPS), or a file with two names a line.",
)  # fmt: skip
@_option(
    "--neighbours",
    type=_COUNT,
    default=20,
    metavar="N",
    help="Partners of each photo, for sequential, retrieval and spatial.",
)
@_option(
    "--retrieval-model", default="facebook/dinov2-small", metavar="SOURCE",
    help="The DINOv2 checkpoint for retrieval: a hub name or a folder.",
)  # fmt: skip
@_option("--masks", type=_PATH, metavar="FOLDER", help="Holds a/b.jpg.png for a/b.jpg. Black is left out.")
@_option(
    "--max-size", type=_COUNT, metavar="PX",
    help="Reduce a photo with a longer side to this. The default is 3200, or 1600 for aliked.",
)  # fmt: skip
@_option(
    "--max-keypoints", type=click.IntRange(1, MAX_KEYPOINTS), metavar="N",
    help="Keep each photo's N strongest keypoints. The default is 8192, or 4096 for aliked.",
)  # fmt: skip
@_option(
    "--cameras", type=click.Choice(["auto", "single", "separate"]), default="auto", metavar="KIND",
    help="Which photos share a camera: auto, single for all of a size, or separate.",
)  # fmt: skip
@_option(
    "--camera-model", default="SIMPLE_RADIAL", metavar="NAME", help="One of COLMAP's, such as OPENCV_FISHEYE."
)
@_option("--camera-params", metavar="LIST", help="The model's parameters, with commas, as COLMAP takes them.")
@click.option(
    "--map", "maps", is_flag=True, help="Go on to a reconstruction in OUT/sparse. It needs pycolmap."
)
@_option(
    "--mapper", type=click.Choice(["incremental", "global"]), metavar="KIND",
    help=f"As --map, with COLMAP's incremental or global mapper. The default is {DEFAULT_MAPPER}.",
)  # fmt: skip
@_extractor
@_weights
@_matcher
@_matcher_weights
@_contrast
@_ratio
@_option(
    "--threshold",
    default=4.0,
    callback=_check_threshold,
    metavar="PX",
    help="An inlier's largest error in pixels.",
)
@_seed
@_device
@_option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")
@_option("--workers", type=_COUNT, metavar="N", help="Start N Dask workers here, each with its own GPU.")
@_json
def collect(folder: Path, output: Path, as_json: bool, maps: bool, mapper: Any, **options: Any) -> None:
    """Match the photos under FOLDER into a database for COLMAP. Run it again to continue, or to add photos."""
    from tensight import collection
    from tensight.cli import progress, summary

    _check_methods(options)
    if options["scheduler"] is not None and options["workers"] is not None:
        raise click.BadParameter(
            "it starts a cluster, so it cannot go with --scheduler", param_hint="--workers"
        )
    try:
        with progress.shown() as report:
            done = collection.collect(folder, output, map=mapper or maps, progress=report, **options)
    except KeyboardInterrupt:
        click.echo("tensight: stopped; run the same command to continue", err=True)
        raise click.exceptions.Exit(INTERRUPTED) from None
    print(summary.as_json(done) if as_json else summary.as_text(done))


@app.command()
@_device
@_plot
def demo(device: str, plot: Path | None) -> None:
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
