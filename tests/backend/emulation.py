"""Makes a CPU run the schedule of a GPU."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

RUN = 16  # A GPU's thread reduces about this many terms in a row. A CPU's would reduce them all.
_reduce, _platform_dependent = lax.reduce, lax.platform_dependent


def reduce_in_runs(operands, starts, combine, axes):
    def cut(x, start):
        x = jnp.moveaxis(x, axes[0], -1)
        x = lax.pad(x, start, [(0, 0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % RUN, 0)])
        return x.reshape(*x.shape[:-1], -1, RUN)

    while (first := jax.tree.leaves(operands)[0]).shape[axes[0]] > RUN:
        operands = _reduce(jax.tree.map(cut, operands, starts), starts, combine, (first.ndim,))
        axes = (first.ndim - 1,)
    return _reduce(operands, starts, combine, axes)


@contextlib.contextmanager
def _using(platform_dependent, reduce, precision):
    with (
        jax.default_matmul_precision(precision),  # This keeps the two kinds of trace apart.
        mock.patch.object(lax, "platform_dependent", platform_dependent),
        mock.patch.object(lax, "reduce", reduce),
    ):
        yield


def as_accelerator():
    return _using(lambda *x, default, **_: default(*x), reduce_in_runs, "float32")


def as_cpu():
    return _using(_platform_dependent, _reduce, None)
