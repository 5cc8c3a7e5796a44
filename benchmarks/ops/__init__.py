"""The rows. Each module in NAMES has a function `rows(device)` that yields the rows for that device."""

NAMES = (
    "match", "nearest", "sift", "geometry", "poses", "tracking", "quality", "arrays", "products", "attention", "pool",
    "corners", "conv", "resample", "boxes", "linalg", "everyday", "gradients", "networks", "resnet", "alike", "aliked",
    "vit", "onnx_models", "collect", "sizes", "startup", "first_calls",
)  # fmt: skip
