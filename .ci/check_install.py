"""Install tensight as a user would, and run its commands there.

    python .ci/check_install.py                   # a wheel built from this checkout
    python .ci/check_install.py git+file://$PWD   # anything else that pip takes

The environment is fresh and outside the checkout. It has no PyTorch, no compiler on PATH, and cannot be written.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from email import message_from_bytes
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")

DRAW_PHOTOS = """
import importlib.util, pathlib, numpy as np
from PIL import Image

assert not importlib.util.find_spec("torch")
noise = np.random.default_rng(0).integers(0, 256, (40, 70), np.uint8)
scene = Image.fromarray(noise).resize((420, 240), Image.Resampling.BICUBIC)
pathlib.Path("photos").mkdir()
for number in range(3):
    scene.crop((40 * number, 0, 40 * number + 320, 240)).save(f"photos/{number}.png")
"""


def build_wheel(folder: Path) -> Path:
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    """Every source file must be there as text, since Triton compiles from it."""
    _, version, *tags = wheel.stem.split("-")
    assert tags == ["py3", "none", "any"], wheel.name
    sources = {
        path.relative_to(ROOT / "src").as_posix()
        for path in (ROOT / "src").rglob("*.py*")
        if path.suffix != ".pyc"
    }
    facts = f"tensight-{version}.dist-info/"
    extras = {
        facts + name for name in ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")
    }
    with zipfile.ZipFile(wheel) as archive:
        differing = set(archive.namelist()) ^ {*sources, *extras, "tensight/py.typed"}
        metadata = message_from_bytes(archive.read(facts + "METADATA"))
    assert not differing, f"missing from the wheel, or stray in it: {sorted(differing)}"
    assert metadata["License-Expression"] == "Apache-2.0"
    assert {"cuda12", "cuda13", "cluster", "demo"} <= set(metadata.get_all("Provides-Extra", []))


def set_writable(folder: Path, writable: bool) -> None:
    for path in [folder, *folder.rglob("*")]:
        if not path.is_symlink():
            mode = 0o555 if path.stat().st_mode & 0o100 else 0o444
            path.chmod(mode | 0o200 * writable)


def changed_at(folder: Path) -> dict[Path, int]:
    return {path: path.lstat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def run_commands(environment: Path, work: Path) -> None:
    work.mkdir()

    def run(program: str, *args: str, home: Path = work) -> None:
        variables = {
            "PATH": str(environment / "bin"),
            "HOME": str(home),
            "XDG_RUNTIME_DIR": str(work),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        subprocess.run([environment / "bin" / program, *args], cwd=work, env=variables, check=True)

    run("python", "-c", DRAW_PHOTOS)
    # With a home that cannot be written either, there is no kernel cache.
    run("tensight", "match", "photos/0.png", "photos/1.png", "--plot", "matches.png", home=Path(os.devnull))
    assert (work / "matches.png").stat().st_size
    run("tensight", "collect", "photos", "-o", "out")
    with closing(sqlite3.connect(work / "out/database.db")) as database:
        verified = database.execute("SELECT COUNT(*) FROM two_view_geometries WHERE rows > 100").fetchone()
    assert verified == (3,), verified


def main(requirement: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if requirement is None:
            check_contents(wheel := build_wheel(folder))
            requirement = str(wheel)
        environment = folder / "environment"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
        subprocess.run([*PIP, "--python", environment, "install", "--no-compile", requirement], check=True)
        set_writable(environment, False)
        try:
            before = changed_at(environment)  # permissions do not bind root
            run_commands(environment, folder / "work")
            assert changed_at(environment) == before, "something was written in the install folder"
        finally:
            set_writable(environment, True)
    print(f"{requirement} installs and runs")


if __name__ == "__main__":
    main(*sys.argv[1:])
