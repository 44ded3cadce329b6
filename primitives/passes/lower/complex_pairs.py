"""A complex value -> its real part and its imaginary part, as two arrays of floats.

Each node is replaced by a JAX function that does the same with simpler ops, until the only complex
ops are `real`, `imag` and `complex`, which cancel. Loops and branches carry both parts. A value
stays whole only as an input, an output or an operand of an op that has no such function.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import Graph, Node, Value, constant, inline, trace
from ...ir.graph import Site
from ...ir.traits import is_basic_fft
from . import complex_functions, fourier

# These do the same to both parts. Their other operands are indices or conditions.
_LINEAR = frozenset(
    """
    add add_any cumsum neg reduce_sum reduce_window_sum scatter-add scatter-sub sub
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev scatter
    select_n slice split squeeze stack tile transpose unstack
    copy device_put name optimization_barrier reshard sharding_constraint stage stop_gradient
    """.split()  # noqa: SIM905
)
_PRODUCTS = ("dot_general", "conv_general_dilated")


def split_complex(graph: Graph, keeps: Callable[[Node], bool] = lambda node: False) -> None:
    """`keeps` says which nodes the target computes on complex numbers by itself."""
    splitter = _Splitter(keeps)
    nodes: list[Node] = []
    splitter.take_apart(graph.inputs, nodes, Site())
    splitter.rewrite(graph.nodes, nodes)
    graph.outputs = [splitter.whole(value, nodes) for value in graph.outputs]
    graph.nodes = nodes


def split_all_but_basic_ffts(graph: Graph) -> None:
    split_complex(graph, lambda node: node.op == "fft" and is_basic_fft(**node.params))


class _Splitter:
    def __init__(self, keeps: Callable[[Node], bool]) -> None:
        self._keeps = keeps
        self._parts: dict[Value, list[Value]] = {}  # one, for a real value that was replaced
        self._wholes: set[Value] = set()
        self._sites: dict[Value, Site] = {}

    def rewrite(self, old: Sequence[Node], new: list[Node]) -> None:
        for node in old:
            self._sites |= dict.fromkeys(node.outputs, node.site)
            if node.bodies:
                self._control_flow(node, new)
            elif not any(map(_is_complex, (*node.inputs, *node.outputs))):
                node.inputs = self._flat(node.inputs)
                new.append(node)
            elif node.op in ("real", "imag"):
                self._parts[node.output] = [self._flat(node.inputs)[node.op == "imag"]]
            elif node.op == "complex":
                stretch = lambda *parts: jnp.broadcast_arrays(*parts)
                self._parts[node.output] = _call(stretch, self._flat(node.inputs), new, node.site)
            elif not self._keeps(node) and (form := _form(node)):
                self._expand(node, form, new)
            else:
                node.inputs = [self.whole(value, new) for value in node.inputs]
                new.append(node)
                self.take_apart(node.outputs, new, node.site)

    def take_apart(self, values: Iterable[Value], nodes: list[Node], site: Site) -> None:
        for value in filter(_is_complex, values):
            self._wholes.add(value)
            self._parts[value] = _call(lambda z: (z.real, z.imag), [value], nodes, site)

    def whole(self, value: Value, nodes: list[Node]) -> Value:
        if value in self._wholes or value.constant is not None:
            return value
        parts = self._flat([value])
        if not _is_complex(value):
            return parts[0]
        # Not `complex`, which is elementwise: later passes would move views onto its result.
        nodes.append(Node("fused.complex", None, parts, {}, self._sites[value]))
        return nodes[-1].produce([value.aval])[0]

    def _flat(self, values: Iterable[Value]) -> list[Value]:
        flat = []
        for value in values:
            if value.constant is not None and _is_complex(value) and value not in self._parts:
                parts = value.constant.real, value.constant.imag
                self._parts[value] = [constant(part.copy()) for part in parts]
            flat += self._parts.get(value, [value])
        return flat

    def _expand(self, node: Node, form: Callable[..., Any], new: list[Node]) -> None:
        operands = (
            list(map(_before_promotion, node.inputs)) if node.op in _PRODUCTS else node.inputs
        )
        simpler: list[Node] = []
        results = _call(form, operands, simpler, node.site)
        self.rewrite(simpler, new)
        for output, result in zip(node.outputs, results, strict=True):
            self._parts[output] = self._flat([result])

    def _control_flow(self, node: Node, new: list[Node]) -> None:
        if node.op == "scan":
            carried = self._flat(node.inputs[: node.params["carried"]])
            node.params = node.params | {"carried": len(carried)}
        node.inputs = self._flat(node.inputs)
        for body in node.bodies:
            self._sites |= dict.fromkeys(body.inputs, node.site)
            body.inputs = self._declare(body.inputs)
            old, body.nodes = body.nodes, []
            self.rewrite(old, body.nodes)
            body.outputs = self._flat(body.outputs)
        node.outputs = self._declare(node.outputs)
        new.append(node)

    def _declare(self, values: Sequence[Value]) -> list[Value]:
        for value in filter(_is_complex, values):
            aval = jax.core.ShapedArray(value.shape, _real_type(value))
            self._parts[value] = [Value(aval, value.node), Value(aval, value.node)]
        return self._flat(values)


def _call(
    fn: Callable[..., Any], args: Sequence[Value], nodes: list[Node], site: Site
) -> list[Value]:
    """The new nodes take the site whole, so that an error names the user's own equation."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        jaxpr, _ = trace(fn, [value.aval for value in args])
    start = len(nodes)
    results = inline(jaxpr, args, nodes, site)
    for node in nodes[start:]:
        node.site = site if site.equations else node.site
    return results


def _is_complex(value: Value) -> bool:
    dtype = getattr(value.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "c"


def _real_type(value: Value) -> np.dtype:
    return np.finfo(value.dtype).dtype if _is_complex(value) else value.dtype


def _before_promotion(value: Value) -> Value:
    """A real operand spares half of a product."""
    if value.node and value.op == "convert_element_type":
        (source,) = value.node.inputs
        return source if source.dtype == _real_type(value) else value
    return value


def _form(node: Node) -> Callable[..., Any] | None:
    params, shape = node.params, node.outputs[0].shape if node.outputs else ()
    match node.op:
        case "scatter" if params["update_jaxpr"] is not None:
            return None
        case op if op in _LINEAR:
            return functools.partial(_on_each_part, node)
        case op if op in _PRODUCTS and _is_complex(node.output):
            return functools.partial(_product, node)
        case "convert_element_type":
            return functools.partial(_convert, node.output)
        case "iota":
            iota = functools.partial(lax.broadcasted_iota, _real_type(node.output), shape)
            return lambda: iota(params["dimension"]).astype(node.output.dtype)
        case "empty" | "zeros_like":
            return lambda *_: jnp.zeros(shape, node.output.dtype)
        case "fft":
            return lambda x: fourier.transform(x, params["fft_type"], params["fft_lengths"], shape)
    return complex_functions.form(node)


def _bind(node: Node, *operands: Any, **changed: Any) -> list[jax.Array]:
    assert node.primitive is not None
    return jax.tree.leaves(node.primitive.bind(*operands, **node.params | changed))


def _on_each_part(node: Node, *operands: jax.Array) -> list[jax.Array]:
    def on(part: str) -> list[jax.Array]:
        args = [getattr(x, part) if jnp.iscomplexobj(x) else x for x in operands]
        if (fill := node.params.get("fill_value")) is None:
            return _bind(node, *args)
        return _bind(node, *args, fill_value=getattr(complex(fill), part))

    results = zip(node.outputs, on("real"), on("imag"))
    return [lax.complex(a, b) if _is_complex(output) else a for output, a, b in results]


def _product(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    dtype = _real_type(node.output)

    def times(a: jax.Array, b: jax.Array) -> jax.Array:
        return _bind(node, a.astype(dtype), b.astype(dtype), preferred_element_type=dtype)[0]

    if not jnp.iscomplexobj(x) and not jnp.iscomplexobj(y):
        return times(x, y).astype(node.output.dtype)
    if not jnp.iscomplexobj(x):
        return lax.complex(times(x, y.real), times(x, y.imag))
    if not jnp.iscomplexobj(y):
        return lax.complex(times(x.real, y), times(x.imag, y))
    return lax.complex(
        times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real)
    )


def _convert(result: Value, x: jax.Array) -> jax.Array:
    real = x.real.astype(_real_type(result))
    if not _is_complex(result):
        return real
    imaginary = x.imag.astype(real.dtype) if jnp.iscomplexobj(x) else jnp.zeros_like(real)
    return lax.complex(real, imaginary)
