"""What the runtime that a graph is written for can do."""

import dataclasses

from .cost import Halving


@dataclasses.dataclass(frozen=True)
class Profile:
    lite: bool = False
    portable: bool = True
    halving: Halving = Halving.NONE

    @property
    def splits_weights(self) -> bool:
        return self.halving is not Halving.NONE


PORTABLE = Profile()
LITE = Profile(lite=True)
# For TensorFlow's own executor, with the fastest first.
NATIVE = tuple(Profile(portable=False, halving=halving) for halving in Halving)
