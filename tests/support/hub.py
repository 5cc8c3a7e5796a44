"""Published weights, for the tests that need them."""

import os

import pytest


def published(name):
    """Downloads a model. In CI it must be there; elsewhere the test skips without it."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    return name
