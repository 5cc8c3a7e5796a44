import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensight as ts
from tensight import backends
from tensight.cli import main


def python(*args):
    source = str(Path(ts.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([source, *sys.path])}
    return subprocess.run(
        [sys.executable, *args], env=environment, capture_output=True, text=True, timeout=60
    )


def test_the_version_is_the_packages(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tensight {ts.__version__}\n"


@pytest.mark.parametrize("args", [[], ["-h"], ["--help"]])
def test_help_lists_the_commands(capsys, args):
    assert main(args) == 0
    out = capsys.readouterr().out
    assert all(command in out for command in ("match", "demo", "devices"))


@pytest.mark.parametrize("args", [["frobnicate"], ["match", "only-one.png"]])
def test_a_wrong_command_line_gets_one_line_and_status_2(capsys, args):
    assert main(args) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_devices_says_what_works_and_what_to_install(capsys, monkeypatch):
    statuses = [
        backends.Status("cuda", False, "install tensight[cuda13]"),
        backends.Status("cpu", True, "Z80"),
    ]
    monkeypatch.setattr(backends, "survey", lambda: statuses)
    assert main(["devices"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "cuda  unavailable  install tensight[cuda13]",
        "cpu   ready        Z80",
    ]


def test_the_cpu_is_always_ready(capsys):
    assert main(["devices"]) == 0
    assert ["cpu", "ready"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]


def test_the_module_runs_as_a_program_and_exits_with_the_status(tmp_path):
    absent = str(tmp_path / "absent.png")
    result = python("-m", "tensight", "match", absent, absent)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"tensight: {absent}: No such file or directory\n"


def test_starting_up_loads_no_gpu_library_or_demo_code():
    script = "import sys; from tensight.cli import main; main(['--version']); print(*sys.modules)"
    loaded = set(python("-c", script).stdout.split())
    assert "tensight.cli" in loaded
    assert not loaded & {"cupy", "rich", "skimage", "triton", "wgpu"}
