"""Vision Transformers against PyTorch on seeded weights, and against transformers on the published ones."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensight as ts
from support.hub import published
from tensight.nn import ViT

safetensors = pytest.importorskip("safetensors.numpy")

HIDDEN, HEADS, PATCH, SIDE, LAYERS, CLASSES, EPS = 32, 2, 4, 16, 2, 5, 1e-3
INNER, SPREAD = 64, 0.2
NAMES = {
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}


def save(folder, family="dinov2", classifier=False, processor=(), **changes):
    """Writes a small checkpoint, and returns its tensors without the backbone's prefix."""
    rng = np.random.default_rng(0)
    shapes = {
        "embeddings.cls_token": (1, 1, HIDDEN),
        "embeddings.position_embeddings": (1, 1 + (SIDE // PATCH) ** 2, HIDDEN),
    }
    layers = {"embeddings.patch_embeddings.projection": (HIDDEN, 3, PATCH, PATCH), "layernorm": (HIDDEN,)}
    for block in (f"encoder.layer.{n}" for n in range(LAYERS)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{part}"] = (HIDDEN, HIDDEN)
        sizes = [(HIDDEN,), (HIDDEN,), (INNER, HIDDEN), (HIDDEN, INNER)]
        layers |= {f"{block}.{name}": size for name, size in zip(NAMES[family], sizes, strict=True)}
        if family == "dinov2":
            shapes |= {f"{block}.layer_scale{n}.lambda1": (HIDDEN,) for n in (1, 2)}
    if classifier:
        layers["classifier"] = (CLASSES, HIDDEN * (2 if family == "dinov2" else 1))
    for name, shape in layers.items():
        shapes[f"{name}.weight"] = shape
        if changes.get("qkv_bias", True) or "attention.attention" not in name:
            shapes[f"{name}.bias"] = shape[:1]
    tensors = {
        name: rng.normal(len(shape) == 1 and "bias" not in name, SPREAD, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    root = f"{family}." if classifier else ""
    saved = {name if name.startswith("classifier") else root + name: x for name, x in tensors.items()}
    safetensors.save_file(saved, folder / "model.safetensors")
    config = {
        "model_type": family, "hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS,
        "patch_size": PATCH, "image_size": SIDE, "layer_norm_eps": EPS,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config | changes))
    if processor is not None:
        settings = {"size": SIDE, "crop_size": SIDE} | dict(processor)
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return tensors


def reference(tensors, family, pixels):
    """The class token, patch tokens and logits, in float64."""
    torch = pytest.importorskip("torch")
    functional, w = torch.nn.functional, {name: torch.from_numpy(x).double() for name, x in tensors.items()}

    def layer(name):
        return w[f"{name}.weight"], w.get(f"{name}.bias")

    def norm(x, name):
        return functional.layer_norm(x, (HIDDEN,), *layer(name), EPS)

    x = functional.conv2d(
        torch.tensor(pixels).double(), *layer("embeddings.patch_embeddings.projection"), PATCH
    )
    grid, positions = x.shape[2:], w["embeddings.position_embeddings"]
    x += functional.interpolate(positions[:, 1:].mT.unflatten(2, (SIDE // PATCH, -1)), grid, mode="bicubic")
    x = torch.cat([(w["embeddings.cls_token"] + positions[:, :1]).expand(len(x), 1, -1), x.flatten(2).mT], 1)
    for block in (f"encoder.layer.{n}" for n in range(LAYERS)):
        norm1, norm2, fc1, fc2 = (f"{block}.{name}" for name in NAMES[family])
        parts = [layer(f"{block}.attention.attention.{part}") for part in ("query", "key", "value")]
        qkv = [functional.linear(norm(x, norm1), *p).unflatten(2, (HEADS, -1)).transpose(1, 2) for p in parts]
        y = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
        y = functional.linear(y, *layer(f"{block}.attention.output.dense"))
        x = x + y * w.get(f"{block}.layer_scale1.lambda1", 1)
        y = functional.linear(functional.gelu(functional.linear(norm(x, norm2), *layer(fc1))), *layer(fc2))
        x = x + y * w.get(f"{block}.layer_scale2.lambda1", 1)
    x = norm(x, "layernorm")
    pooled = torch.cat([x[:, 0], x[:, 1:].mean(1)], 1) if family == "dinov2" else x[:, 0]
    logits = functional.linear(pooled, *layer("classifier")) if "classifier.weight" in w else None
    return x[:, 0], x[:, 1:].unflatten(1, grid), logits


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


@pytest.mark.parametrize(
    ("family", "options", "size"),
    [
        ("dinov2", {}, (27, 13)),
        ("dinov2", {"classifier": True, "qkv_bias": False}, (16, 16)),
        ("vit", {"classifier": True}, (16, 16)),
    ],
)
def test_it_agrees_with_pytorch_on_every_replay(tmp_path, device, family, options, size):
    tensors = save(tmp_path, family, **options)
    model = ViT.from_pretrained(tmp_path, device=device)
    batches = [noise(2, 3, *size, seed=seed) for seed in range(4)]
    outputs = [model.forward(ts.asarray(pixels, device=device)) for pixels in batches]
    for pixels, output in zip(batches, outputs, strict=True):
        assert output.patch_tokens.device == model.device
        assert_close(output, reference(tensors, family, pixels))


def test_it_agrees_with_pytorch_at_vit_base_s_size(tmp_path, device, monkeypatch):
    """With seeded weights, for a machine that cannot download the published ones."""
    cat = pytest.importorskip("skimage.data").chelsea()
    sizes = {
        "HIDDEN": 768,
        "INNER": 3072,
        "HEADS": 12,
        "LAYERS": 12,
        "PATCH": 16,
        "SIDE": 224,
        "CLASSES": 1000,
    }
    for name, value in (sizes | {"SPREAD": 0.03}).items():
        monkeypatch.setitem(globals(), name, value)
    tensors = save(tmp_path, "vit", classifier=True)
    model = ViT.from_pretrained(tmp_path, device=device)
    (tmp_path / "model.safetensors").unlink()  # 350 MB that pytest would keep
    assert_close(model([cat]), reference(tensors, "vit", model.preprocess([cat])))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-2), ("bfloat16", 8e-2)])
def test_half_precision_is_close(tmp_path, device, dtype, tolerance):
    tensors, pixels = save(tmp_path), noise(2, 3, SIDE, SIDE)
    output = ViT.from_pretrained(tmp_path, dtype, device).forward(pixels)
    assert isinstance(output.class_token, np.ndarray)
    assert_close(output, reference(tensors, "dinov2", pixels), tolerance)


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
