import json
from unittest import mock

import pytest

import tensight as ts
from support import albums, processes

pytest.importorskip("distributed")
cluster = pytest.importorskip("tensight.collection.cluster")

KILLING = """
    import os, signal, distributed
    import tensight as ts
    from tensight.collection import run
    run._BLOCK_SIDE = 2
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster, distributed.Client(cluster) as client:
        killed = []

        def progress(stage, done, total):
            if done and stage not in killed:
                killed.append(stage)
                client.wait_for_workers(2)
                os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)

        ts.collect({photos!r}, {out!r}, device="cpu", scheduler=cluster.scheduler_address, progress=progress)
        print(*killed)
"""

OWN_CLUSTER = """
    import json, psutil
    import tensight as ts
    hosts = set()

    def progress(*_):
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            hosts.update(c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN)

    summary = ts.collect({photos!r}, {out!r}, device={device!r}, workers=2, progress=progress)
    print(json.dumps([sorted(hosts), summary.device]))
"""


@pytest.mark.exhaustive
def test_killed_workers_change_nothing(tmp_path, out):
    photos = albums.album(tmp_path / "photos", 12)
    ts.collect(photos, tmp_path / "whole", device="cpu")
    assert processes.run(KILLING.format(photos=str(photos), out=str(out))) == "extract match"
    assert albums.contents(out) == albums.contents(tmp_path / "whole")


@pytest.mark.sweep("webgpu")
@pytest.mark.slow_in_software
def test_our_own_cluster_listens_on_loopback_alone_and_gives_the_same_contents(device, photos, out, tmp_path):
    (photos / "bad.jpg").touch()
    ts.collect(photos, tmp_path / "whole", device=device)
    printed = processes.run(OWN_CLUSTER.format(photos=str(photos), out=str(out), device=device))
    assert json.loads(printed) == [["127.0.0.1"], f"2 Dask workers ({device})"]
    assert albums.contents(out) == albums.contents(tmp_path / "whole")


FAILING = """
    import sys, dask, distributed
    from tensight.cli import main
    from tensight.collection import cluster, run, store
    cluster._WORKER_TIMEOUT, cluster._POLL_SECONDS, run._BLOCK_SIDE = 0.3, 0.1, 2
    dask.config.set({{"distributed.comm.timeouts.connect": "1s"}})
    theirs = distributed.LocalCluster(
        n_workers={workers}, threads_per_worker=1, processes=False, protocol="tcp", host="127.0.0.1",
        dashboard_address="127.0.0.1:0", silence_logs=50,
    )
    select_pairs = store.Store.select_pairs
    store.Store.select_pairs = lambda *args: ({meanwhile}, select_pairs(*args))[1]
    sys.exit(main({arguments} + ["--scheduler", {address}]))
"""

INTERRUPTED = """
    import os, signal, sys
    from tensight.cli import main
    from tensight.collection import store
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    store.Store.share_cameras = lambda *_: os.killpg(os.getpid(), signal.SIGINT)
    sys.exit(main({arguments} + ["--workers", "2"]))
"""


def failure(program, photos, out, **fields):
    """The status of a command, and what it printed beside its progress."""
    arguments = ["collect", str(photos), "-o", str(out), "--device", "cpu"]
    child = processes.start(program.format(arguments=arguments, **fields))
    try:
        _, errors = child.communicate(timeout=120)
    finally:
        child.kill()
    lines = [line for line in errors.splitlines() if not line.startswith(("extract: ", "match: "))]
    assert len(lines) == 1, (child.returncode, errors)
    (line,) = lines
    return child.returncode, line


@pytest.mark.sweep(keep=lambda workers: workers == 0)
@pytest.mark.parametrize(
    ("workers", "meanwhile", "address", "message"),
    [
        (0, "0", "theirs.scheduler_address", "had no worker"),
        (1, "theirs.sync(theirs.workers[0].close)", "theirs.scheduler_address", "had no worker"),
        (1, "theirs.close()", "theirs.scheduler_address", "the scheduler went away"),
        (0, "0", "'tpc://127.0.0.1'", "is like tcp://"),
    ],
    ids=["no-worker", "workers-gone", "scheduler-gone", "address"],
)
def test_a_cluster_that_fails_is_reported_in_a_line(photos, out, workers, meanwhile, address, message):
    status, line = failure(FAILING, photos, out, workers=workers, meanwhile=meanwhile, address=address)
    assert status == 1
    assert message in line
    assert out.exists() == bool(workers)


@pytest.mark.exhaustive
def test_ctrl_c_stops_our_own_cluster_quietly(photos, out):
    assert failure(INTERRUPTED, photos, out) == (130, "tensight: stopped; run the same command to continue")


def test_the_workers_of_each_machine_are_numbered_from_zero():
    from tensight.collection.cluster import rank

    workers = {
        "x:9": {"host": "x", "name": 0},
        "y:1": {"host": "y", "name": 1},
        "x:1": {"host": "x", "name": 2},
    }
    assert [rank(workers, address) for address in workers] == [0, 0, 1]


OWN_EXTRACTOR = """
    import numpy as np, tensight as ts
    filters = np.random.default_rng(0).standard_normal((16, 3, 7, 7), np.float32)

    def network(image):
        return abs((maps := ts.conv2d(image - 0.5, filters, padding=3))[0]), maps

    for out, workers in zip({outs!r}, (None, 1)):
        ts.collect({photos!r}, out, extractor=network, camera_params="300,120,90,0", device="cpu", workers=workers)
"""


@pytest.mark.exhaustive
def test_a_cluster_takes_a_function_a_camera_and_gps(photos, out, tmp_path):
    albums.with_gps(photos / "4.jpg", 4, 0)
    processes.run(OWN_EXTRACTOR.format(photos=str(photos), outs=[str(out), str(tmp_path / "cluster")]))
    assert albums.contents(out) == (found := albums.contents(tmp_path / "cluster"))
    assert len(found["pose_priors"]) == 1


def test_a_worker_checks_its_weights_once_for_each_run():
    config, task = mock.Mock(), mock.MagicMock()
    for config.run_id in "first", "first", "second":
        cluster._work("cpu", config, task, None)
    assert config.check_this_process.call_count == 2
