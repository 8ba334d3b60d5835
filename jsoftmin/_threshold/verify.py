"""The solver's last step for a prior in logarithms, under which a criterion can bend sharply."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.layout import Layout
from jsoftmin._base.margins import noise
from jsoftmin._criteria.criterion import Search
from jsoftmin._softmin.prior import LogWeights
from jsoftmin._threshold.solver import solve

# Rounding exponents of hundreds of nats does no more than moving λ by this many epsilons.
_BACK_OFF = 8


def solve_for(operands: Any, search: Search, layout: Layout | None = None) -> Array:
    """`solve`, and if the pytree `operands` holds a `LogWeights`, a proof that the root is safe.

    The solver trusts its last step, which a sharp bend can defeat. So the root rises by doubling
    steps until the target is met a little below it.
    """
    root = solve(search, layout)
    leaves = jax.tree.leaves(operands, is_leaf=lambda x: isinstance(x, LogWeights))
    if not any(isinstance(x, LogWeights) for x in leaves):
        return root
    step = _BACK_OFF * jnp.finfo(root.dtype).eps

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        root, rise, fails = state
        fails &= ~(search.probe(root * (1 - step))[0] >= -noise(root.dtype) / 2)
        root = jnp.where(fails, jnp.minimum(root * (1 + rise), search.upper), root)
        return root, 2 * rise, fails & (root < search.upper)

    start = root, jnp.asarray(step), (search.known < 0) & (root > 0) & (root < search.upper)
    return lax.while_loop(lambda state: jnp.any(state[2]), advance, start)[0]
