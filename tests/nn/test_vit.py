"""Vision Transformers against float64 on seeded weights, and against transformers on the published ones."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensight as ts
from support.hub import published
from support.vit import BASE, SMALL, reference, save
from tensight.nn import ViT

HIDDEN, SIDE, CLASSES = SMALL.hidden, SMALL.side, SMALL.classes


def assert_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            a, b = np.asarray(ours), np.asarray(theirs)
            assert (a.shape, a.dtype) == (b.shape, np.float32)
            assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def photo(height=40, width=57):
    return np.random.default_rng(2).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.sweep("webgpu", keep=lambda size: size == (27, 13))
@pytest.mark.parametrize(
    ("family", "options", "size"),
    [
        ("dinov2", {}, (27, 13)),
        ("dinov2", {"classifier": True, "qkv_bias": False}, (16, 16)),
        ("vit", {"classifier": True}, (16, 16)),
    ],
)
def test_it_agrees_with_float64_on_every_call(tmp_path, device, family, options, size):
    tensors = save(tmp_path, family, **options)
    model = ViT.from_pretrained(tmp_path, device=device)
    batches = [noise(2, 3, *size, seed=seed) for seed in range(4)]
    outputs = [model.forward(ts.asarray(pixels, device=device)) for pixels in batches]
    for pixels, output in zip(batches, outputs, strict=True):
        assert output.patch_tokens.device == model.device
        assert_close(output, reference(tensors, family, pixels))


@pytest.mark.exhaustive
@pytest.mark.slow_in_software
def test_it_agrees_with_float64_at_vit_base_s_size(tmp_path, device):
    """With seeded weights, for a machine that cannot download the published ones."""
    cat = pytest.importorskip("skimage.data").chelsea()
    tensors = save(tmp_path, "vit", classifier=True, sizes=BASE)
    model = ViT.from_pretrained(tmp_path, device=device)
    (tmp_path / "model.safetensors").unlink()  # 350 MB that pytest would keep
    assert_close(model([cat]), reference(tensors, "vit", model.preprocess([cat]), BASE))


@pytest.mark.parametrize(("family", "size"), [("dinov2", (27, 13)), ("vit", (16, 16))])
def test_the_reference_agrees_with_transformers(tmp_path, torch, family, size):
    transformers = pytest.importorskip("transformers")
    widths = {"intermediate_size": SMALL.inner, "mlp_ratio": SMALL.inner // HIDDEN, "num_labels": CLASSES}
    tensors, pixels = save(tmp_path, family, classifier=True, **widths), noise(2, 3, *size)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    with torch.no_grad():
        tokens = theirs.base_model(torch.from_numpy(pixels)).last_hidden_state
        logits = theirs(torch.from_numpy(pixels)).logits
    expected = reference(tensors, family, pixels)
    assert_close((tokens[:, 0], tokens[:, 1:].reshape(expected[1].shape), logits), expected, 1e-5)


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-2), ("bfloat16", 8e-2)])
def test_half_precision_is_close(tmp_path, device, dtype, tolerance):
    tensors, pixels = save(tmp_path), noise(2, 3, SIDE, SIDE)
    output = ViT.from_pretrained(tmp_path, dtype, device).forward(pixels)
    assert isinstance(output.class_token, np.ndarray)
    assert_close(output, reference(tensors, "dinov2", pixels), tolerance)


@pytest.mark.sweep("webgpu")
def test_it_runs_inside_a_compiled_function(tmp_path, device):
    tensors, pixels = save(tmp_path), noise(2, 3, 27, 13)
    model = ViT.from_pretrained(tmp_path, device=device)
    doubled = ts.compile(lambda x: model.forward(x * 2))
    for _ in range(2):
        assert_close(doubled(ts.asarray(pixels, device=device)), reference(tensors, "dinov2", pixels * 2))


def test_pytorch_s_tensors_come_back_as_such(tmp_path, device):
    torch = pytest.importorskip("torch")
    tensors, pixels = save(tmp_path), noise(2, 3, SIDE, SIDE)
    given = torch.from_numpy(pixels).to("cuda" if device == "cuda" else "cpu")
    output = ViT.from_pretrained(tmp_path, device=device).forward(given)
    assert output.patch_tokens.device == given.device
    assert_close([x.cpu() for x in output[:2]], reference(tensors, "dinov2", pixels)[:2])


def test_every_form_of_a_photo_gives_one_answer(tmp_path):
    save(tmp_path, "vit", classifier=True)
    model, image = ViT.from_pretrained(tmp_path, device="cpu"), photo()
    forms = [image, Image.fromarray(image), image / 255, image * np.uint16(257), ts.asarray(image)]
    assert_close([x[0] for x in model(forms)], model(image))
    assert (model.preprocess(forms) == model.preprocess(image)).all()
    assert (model.preprocess(image[..., 0]) == model.preprocess(image[..., [0, 0, 0]])).all()
    assert model(image, size=(8, 20)).patch_tokens.shape == (2, 5, HIDDEN)
    assert len(model.labels) == CLASSES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "dinov2_with_registers"}, "dinov2_with_registers"),
        ({"hidden_act": "gelu_new"}, "hidden_act"),
        ({"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ({"patch_size": [4, 2]}, "patch_size"),
        ({"num_attention_heads": 5}, "num_attention_heads"),
        ({"image_size": 32}, "position_embeddings"),
        ({"num_hidden_layers": 3}, "encoder.layer.2"),
        ({"processor": {"image_processor_type": "ConvNextImageProcessor"}}, "ConvNext"),
        ({"processor": {"size": {"longest_edge": 9}}}, "longest_edge"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, message):
    save(tmp_path, **changes)
    with pytest.raises((ValueError, KeyError), match=message):
        ViT.from_pretrained(tmp_path, device="cpu")


def test_bad_input_is_explained(tmp_path):
    save(tmp_path)
    model = ViT.from_pretrained(tmp_path, device="cpu")
    for call, given, message in [
        (model, "photo.jpg", "read_image"),
        (model, noise(3, 16, 16), "forward"),
        (model, photo().astype(float), "divide by 255"),
        (model, np.full((8, 8), np.nan), "finite"),
        (model, [], "at least one"),
        (model.forward, noise(16, 16, 3), "height, width"),
        (model.forward, noise(3, 3, 16), "at least 4"),
        (model.forward, np.zeros((3, 16, 16), np.uint8), "normalised floats"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call(given)


def test_only_photos_need_the_preprocessor_s_file(tmp_path):
    save(tmp_path, processor=None)
    model = ViT.from_pretrained(tmp_path, device="cpu")
    assert model.forward(noise(3, SIDE, SIDE)).logits is None
    with pytest.raises(ValueError, match="preprocessor_config"):
        model(photo())


@pytest.mark.parametrize(
    ("name", "architecture", "processor"),
    [
        ("facebook/dinov2-small", "Dinov2Model", "BitImageProcessorPil"),
        ("google/vit-base-patch16-224", "ViTForImageClassification", "ViTImageProcessorPil"),
    ],
)
@pytest.mark.exhaustive
@pytest.mark.slow_in_software
def test_published_weights_agree_with_transformers(device, name, architecture, processor):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    cat = pytest.importorskip("skimage.data").chelsea()
    published(name)
    model = ViT.from_pretrained(name, device=device)
    theirs = getattr(transformers, architecture).from_pretrained(name)
    pixels = getattr(transformers, processor).from_pretrained(name)(cat, return_tensors="pt").pixel_values
    np.testing.assert_allclose(model.preprocess([cat]), pixels, atol=1e-6)
    output = model([cat])
    with torch.no_grad():
        tokens = theirs.base_model(pixels).last_hidden_state
        logits = theirs(pixels).logits if model.labels else None
    assert_close(output, (tokens[:, 0], tokens[:, 1:].reshape(output.patch_tokens.shape), logits))
    assert not model.labels or "cat" in model.labels[output.logits.argmax()]


@pytest.mark.exhaustive
def test_the_example_finds_the_shift_between_two_photos(tmp_path):
    image = pytest.importorskip("skimage.data").astronaut()
    published("facebook/dinov2-small")
    paths = [str(tmp_path / name) for name in ("left.png", "right.png", "matches.png")]
    Image.fromarray(image[:400, :400]).save(paths[0])
    Image.fromarray(image[45:445, 80:480]).save(paths[1])
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "patch_matching.py"))
    points0, points1 = example["main"]([*paths, "--patches", "16"])
    assert len(points0) > 50
    assert np.mean(np.abs(points0 - points1 - (80, 45)).max(1) < 25) > 0.75  # within a patch
    with Image.open(paths[2]) as picture:
        assert picture.width > picture.height
