"""Published weights, from a local stand-in for the Hugging Face hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from safetensors.numpy import save
from skimage import data

from support import extractors, lightglue, processes

# The stand-in serves seeded weights, so the program pins those in place of the authors'.
PROGRAM = """
import contextlib, io, json
from tensight.cli import main
from tensight.nn.hub import HubFile
from tensight.vision.learned import matcher, published

published.ALIKED_FILES["aliked-n16"] = HubFile(*{aliked})
matcher.LIGHTGLUE_FILES["aliked"] = HubFile(*{lightglue})
flags = "--extractor aliked --matcher lightglue --device cpu --geometry none".split()
with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
    status = main(["match", {photo!r}, {photo!r}, *flags])
print(json.dumps([status, out.getvalue(), err.getvalue()]))
"""
FILES = {"aliked": save(extractors.aliked_weights()), "lightglue": save(lightglue.weights(128))}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        contents = self.server.files.get(self.path)
        self.server.requests.append(self.path)
        self.send_response(self.server.refusal if contents is None else 200)
        self.send_header("Content-Length", str(len(contents or b"")))
        self.send_header("ETag", hashlib.sha256(contents or b"").hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {
            f"/kornia/{name}/resolve/main/{name}.safetensors": file for name, file in FILES.items()
        }
        server.requests, server.refusal = [], 404
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def match(hub, tmp_path):
    Image.fromarray(data.astronaut()[60:135, 170:276]).save(tmp_path / "a.png")
    pins = {
        name: (f"kornia/{name}", f"{name}.safetensors", hashlib.sha256(file).hexdigest())
        for name, file in FILES.items()
    }
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
        "no_proxy": "127.0.0.1",
    }
    program = PROGRAM.format(photo=str(tmp_path / "a.png"), **pins)
    return lambda **changes: json.loads(processes.run(program, **settings | changes))


def test_weights_are_downloaded_once_and_a_damaged_copy_again(match, hub, tmp_path):
    status, out, err = match()
    assert (status, "Matches" in out) == (0, True)
    assert "aliked.safetensors" in err
    assert "lightglue.safetensors" in err
    hub.requests.clear()
    next(tmp_path.glob("hub/**/lightglue.safetensors")).write_bytes(b"damaged")
    assert match()[0] == 0
    assert {path for path in hub.requests if "resolve" in path} == {
        "/kornia/lightglue/resolve/main/lightglue.safetensors"
    }


def test_a_file_with_another_digest_is_refused(match, hub, tmp_path):
    hub.files["/kornia/lightglue/resolve/main/lightglue.safetensors"] = FILES["aliked"]
    status, _, err = match()
    assert status == 1
    assert "is not the authors' file" in err
    assert "--matcher-weights" in err
    assert not [
        path for path in tmp_path.glob("hub/*lightglue/*/**/*") if path.is_file() and path.stat().st_size > 99
    ]


def test_offline_it_says_which_file_to_fetch_and_how_to_pass_it(match, hub):
    status, _, err = match(HF_HUB_OFFLINE="1")
    assert (status, hub.requests) == (1, [])
    assert "/kornia/aliked/resolve/main/aliked.safetensors" in err
    assert "--weights" in err
    assert "HF_HUB_OFFLINE is set" in err
    assert "downloading" not in err


def test_a_refusal_without_a_message_gives_its_status(match, hub):
    hub.files, hub.refusal = {}, 403
    assert "(403 Forbidden)" in match()[2]
