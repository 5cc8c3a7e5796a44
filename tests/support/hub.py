"""Published weights, for the tests that need them."""

import pytest


def published(name):
    """Downloads a model, or skips the test."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return name
