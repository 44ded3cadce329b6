"""What Keras has no public name for. Keras itself is never imported."""

from typing import Any


def nested_layers(layer: Any) -> list[Any]:
    """The layer and all those within it. Only a `Model` has `layers`, and only one level deep."""
    return layer._flatten_layers()
