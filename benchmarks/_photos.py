"""Varied crops of the photographs that scikit-image ships, to calibrate and judge classifiers."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from examples import imagenet

# No photograph is in both sets.
FOR_CALIBRATION = ("coffee.png", "motorcycle_left.png", "ihc.png", "coins.png")
FOR_JUDGING = ("astronaut.png", "chelsea.png", "rocket.jpg", "camera.png", "hubble_deep_field.jpg")


def crops(names: Sequence[str], count: int, seed: int = 0) -> np.ndarray:
    """Squares of 40% to 100% of a photograph's shorter side, half of them mirrored."""
    random = np.random.default_rng(seed)
    photos = [Image.open(io.BytesIO(imagenet.photo(name))).convert("RGB") for name in names]
    squares = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = random.uniform(0.4, 1) * min(photo.size)
        left, top = (random.uniform(0, size - side) for size in photo.size)
        box = left, top, left + side, top + side
        square = np.asarray(photo.resize((imagenet.SIZE, imagenet.SIZE), box=box))
        squares.append(square[:, ::-1] if random.integers(2) else square)
    return np.stack(squares).astype(np.float32) / 255
