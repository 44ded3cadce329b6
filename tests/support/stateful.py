"""An Equinox model with statistics and dropout, for each format that keeps state."""

import equinox as eqx


class Stateful(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(4, "rows", momentum=0.5, mode="ema")
        self.dropout = eqx.nn.Dropout(0.5)

    def __call__(self, x, state, *, key=None):
        y, state = self.norm(x, state)
        return {"normal": y, "dropped": self.dropout(y, key=key)}, state
