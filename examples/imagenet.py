"""What surrounds an ImageNet network in a server: image bytes in, labels and scores out."""

from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

import jax2tf
from examples import hub

SIZE = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

type Network = Callable[[hub.Params, jax.Array], jax.Array]


def labels() -> list[str]:
    """The 1,000 class names. timm's models don't list them, so they come from ViT's."""
    names = hub.config("google/vit-base-patch16-224")["id2label"]
    return [names[str(index)].split(",")[0] for index in range(len(names))]


def photo(name: str = "coffee.png") -> bytes:
    """One of the photographs that scikit-image ships."""
    return (resources.files("skimage.data") / name).read_bytes()


def decode(images: tf.Tensor) -> tf.Tensor:
    """JPEG or PNG files of any size, as (batch, 224, 224, 3) center crops between 0 and 1."""

    def center_crop(file: tf.Tensor) -> tf.Tensor:
        pixels = tf.io.decode_image(file, channels=3, expand_animations=False)
        side = tf.maximum(tf.reduce_min(tf.shape(pixels)[:2]) * 7 // 8, 1)
        square = tf.image.resize_with_crop_or_pad(pixels, side, side)
        return tf.image.resize(square, (SIZE, SIZE), antialias=True) / 255

    return tf.map_fn(center_crop, images, fn_output_signature=tf.TensorSpec([SIZE, SIZE, 3]))


def normalize(images: jax.Array) -> jax.Array:
    return (images - jnp.array(MEAN)) / jnp.array(STD)


def export(path: str | Path, network: Network, params: hub.Params, **options: Any) -> Any:
    """Saves `network` as a classifier of image files; `options` go to `jax2tf.save`."""
    names = labels()

    def top_five(logits: tf.Tensor) -> dict[str, tf.Tensor]:
        scores, classes = tf.math.top_k(tf.nn.softmax(logits), 5)
        return {"labels": tf.gather(names, classes), "scores": scores}

    return jax2tf.save(
        path,
        network,
        [tf.TensorSpec([None], tf.string, name="images")],
        params=params,
        preprocess=decode,
        postprocess=top_five,
        examples=[([photo("coffee.png")],), ([photo("chelsea.png"), photo("rocket.jpg")],)],
        **options,
    )
