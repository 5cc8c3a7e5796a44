"""The examples that take a photo to names and to drawn boxes."""

import json

import numpy as np
import pytest
from PIL import Image

from examples import onnx_faces, onnx_labels

onnx = pytest.importorskip("onnx")


def test_a_photo_gets_the_name_of_its_class(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]> colours (float[1, 3, 224, 224] x) => (float[1, 3] y) {
        y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {0: "red", 1: "green", 2: "blue"}}))
    Image.new("RGB", (300, 240), (0, 250, 120)).save(tmp_path / "photo.png")
    found = onnx_labels.labels(
        *(str(tmp_path / name) for name in ("model.onnx", "photo.png", "config.json")), "cpu"
    )
    assert [name for name, _ in found] == ["green", "blue", "red"]


@pytest.mark.exhaustive
def test_the_astronaut_s_face_gets_a_box(shared_data, tmp_path):
    Image.fromarray(pytest.importorskip("skimage.data").astronaut()[:250, 130:330]).save(
        tmp_path / "photo.png"
    )
    model = shared_data.parent / "models" / "yunet.onnx"
    (box,) = onnx_faces.draw(model, tmp_path / "photo.png", tmp_path / "boxes.png", "cpu")
    np.testing.assert_allclose(box, [48, 62, 140, 178], atol=12)
    with Image.open(tmp_path / "boxes.png") as drawn:
        assert drawn.getpixel((int(box[0]) + 1, 120)) == (0, 255, 0)
