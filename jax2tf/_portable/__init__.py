"""Primitives rewritten in simpler JAX, for both back ends.

JAX computes these with LAPACK or with messages between devices, and TensorFlow has neither. Each
table maps a primitive's name to a function of its operands and parameters.
"""

from collections.abc import Callable
from typing import Any

from . import eigen, householder, solvers
from .collectives import COLLECTIVES

__all__ = ["COLLECTIVES", "LINALG"]

LINALG: dict[str, Callable[..., Any]] = {
    "cholesky_update": solvers.cholesky_update,
    "eig": eigen.eig,
    "geqp3": householder.geqp3,
    "geqrf": householder.geqrf,
    "hessenberg": householder.hessenberg,
    "householder_product": householder.householder_product,
    "lu": solvers.lu,
    "lu_pivots_to_permutation": solvers.lu_pivots_to_permutation,
    "ormqr": householder.ormqr,
    "schur": eigen.schur,
    "symmetric_product": solvers.symmetric_product,
    "tridiagonal": householder.tridiagonal,
    "tridiagonal_solve": solvers.tridiagonal_solve,
}
