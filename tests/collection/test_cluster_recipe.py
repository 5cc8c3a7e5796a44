import os
import re
import shutil
import signal
import subprocess
import sysconfig

import pytest

from support.processes import ROOT
from tensight.backends.cpu.threads import thread_count

distributed = pytest.importorskip("distributed")

LOOPBACK = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("nproc"), reason="the recipe is for Linux")
def test_the_documented_workers_use_the_machine_s_cores():
    (line,) = re.findall(r".*dask worker .*", (ROOT / "docs/collections.md").read_text())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment["PYTHONPATH"] = str(ROOT / "src")
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        distributed.Client(cluster) as client,
    ):
        command = f"workers=1; {re.sub('tcp://[0-9.:]+', cluster.scheduler_address, line)} {LOOPBACK}"
        shell = subprocess.Popen(["sh", "-c", command], env=environment, start_new_session=True)
        try:
            client.wait_for_workers(1, timeout=120)
            threads = client.submit(thread_count)
            assert threads.result() == len(os.sched_getaffinity(0))
        finally:
            os.killpg(shell.pid, signal.SIGTERM)
            shell.wait()
