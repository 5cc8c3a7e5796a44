"""Ctrl-C while the command is starting."""

import os
import subprocess
import sys

import pytest

from support.processes import ROOT

# As `sitecustomize`, it sends the signal as a given module starts to load.
INTERRUPTER = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
sys.addaudithook(lambda event, args: event == "import" and args[0] == {!r} and signal.raise_signal(signal.SIGINT))
"""
IN_A_FINALIZER = """
import signal, time, weakref
from tensight.cli import app

@app.command()
def wait():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
    for _ in range(1000):
        time.sleep(0.01)
"""
SCRIPT = "import sys\nfrom tensight.cli import main\nsys.exit(main())"


def interrupted(folder, module, *arguments):
    (folder / "sitecustomize.py").write_text(INTERRUPTER.format(module))
    paths = [str(folder), str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize("module", ["numpy", "click", "llvmlite"])
def test_the_command_stops_without_a_traceback(tmp_path, module):
    (tmp_path / "tensight").write_text(SCRIPT)
    for command in (["-m", "tensight"], [str(tmp_path / "tensight")]):
        assert interrupted(tmp_path, module, *command, "devices") == (130, "")


def test_ctrl_c_in_a_finalizer_is_not_lost(tmp_path):
    (tmp_path / "tensight").write_text(IN_A_FINALIZER + SCRIPT)
    assert interrupted(tmp_path, None, str(tmp_path / "tensight"), "wait") == (130, "")


def test_another_program_gets_its_keyboard_interrupt(tmp_path):
    assert (
        "KeyboardInterrupt" in interrupted(tmp_path, "numpy", "-c", "from tensight import add", "tensight")[1]
    )
