"""The program of `pycolmap_process`. It imports nothing of tensight, and prints a line of JSON for each message."""

import json
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def known_focal(pycolmap: Any, report: Callable[[Any], None], path: str) -> None:
    camera = pycolmap.infer_camera_from_image(path)
    report(camera.mean_focal_length() if camera.has_prior_focal_length else 0)


def reconstruct(
    pycolmap: Any,
    report: Callable[[Any], None],
    database: str,
    folder: str,
    mapper: str,
    seed: int,
    threads: int,
) -> None:
    """Write the models in numbered folders, the largest first. Reports 1 for each photo that is registered."""
    shared, scratch = {"random_seed": seed % 2**31, "num_threads": threads}, f"{folder}.unordered"
    Path(scratch).mkdir()
    if mapper == "global":
        pycolmap.calibrate_view_graph(
            database, pycolmap.ViewGraphCalibrationOptions(random_seed=seed % 2**31)
        )
        models = pycolmap.global_mapping(database, scratch, scratch, pycolmap.GlobalPipelineOptions(**shared))
    else:
        options = pycolmap.IncrementalPipelineOptions(extract_colors=False, **shared)
        models = pycolmap.incremental_mapping(
            database, scratch, scratch, options, next_image_callback=lambda: report(1)
        )
    for number, model in enumerate(sorted(models.values(), key=lambda model: -model.num_reg_images())):
        model.update_point_3d_errors()
        (own := Path(folder, str(number))).mkdir(parents=True)
        model.write(own)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # so that what the library prints goes to the log
        function = {"known_focal": known_focal, "reconstruct": reconstruct}[sys.argv[1]]
        args: list[Any] = json.loads(sys.argv[2])
        function(import_module("pycolmap"), lambda x: print(json.dumps(x), file=pipe, flush=True), *args)  # type: ignore[operator]


if __name__ == "__main__":
    main()
