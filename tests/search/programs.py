"""Random programs for the search, and adversarial input for each."""

import contextlib
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jsoftmin as jsm

inf, nan = np.inf, np.nan
OPERATORS = ["softmin", "mellowmax", "relaxation_error"]
WEIGHTS = ["gibbs_weights", "log_gibbs_weights", "softmin_gradient"]
GOALS = ["threshold", "calibrate", "coverage"]
# A new criterion goes here, with its tolerances in `draw_input` and its formulas in `reference`.
CRITERIA = ["error", "regret", "kl", "ess", "entropy"]
MODES = [None, "jvp", "vjp"]
KINDS = [
    (name, criterion, mode)
    for name in OPERATORS + WEIGHTS + GOALS
    for criterion in (CRITERIA if name in GOALS else [None])
    for mode in ([None] if name == "coverage" else MODES)
]
LENGTHS = [1, 2, 3, 5, 12, 13, 17, 24, 25, 32, 40, 64, 100, 257, 1500, 33_001]
SMALL, LARGE = [2000, 4000, 9000], [50_000, 300_000, 600_000, 1_200_000]
POOL_ELEMENTS = 6000


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


@dataclasses.dataclass
class Program:
    """All that is static. `shapes` has each argument's batch shape, with 1 where it is shared."""

    name: str
    dtype: type
    batch: tuple
    length: int
    axis: int
    shapes: dict
    options: dict
    mode: str | None
    moving: list
    stack: list
    is_jitted: bool
    is_strict: bool
    on_mesh: bool

    @classmethod
    def draw(cls, rng, name, criterion, mode, sizes):
        """One of `KINDS`, with about as many costs as one of `sizes`, and all else at random."""
        size = pick(rng, *sizes)
        length = pick(rng, *(x for x in LENGTHS if 18 * x <= max(sizes)))
        rank = pick(rng, 1, 1, 2, 2, 3)
        rows = max(size / length, 18)
        batch = [max(2, round(rows**x)) for x in rng.dirichlet(np.full(rank, 0.7))]
        batch[np.argmax(batch)] = max(2, round(rows * max(batch) / math.prod(batch)))

        options = {} if name == "mellowmax" else {"maximize": pick(rng, False, True)}
        names = ["costs", *(x for x in ("where", "weights") if rng.random() < 0.5)]
        names = [x for x in names if (x, criterion) != ("weights", "entropy")]
        if "weights" not in names and "gibbs" not in name:
            options["normalize"] = pick(rng, True, True, False)
        if name in GOALS:
            options["criterion"] = criterion
            has_units = criterion in ("error", "regret")
            names += (
                pick(rng, ["tol"], ["tol"], ["rtol"], ["tol", "rtol"]) if has_units else ["tol"]
            )
        if name not in ("threshold", "calibrate"):
            names.append("inv_temp")
        shapes = {}
        for x in names:
            share = 0 if x == "costs" else pick(rng, 0, 0, 0.5, 1)
            shapes[x] = [1 if rng.random() < share else n for n in batch]

        moving = [x for x in names if x != "where" and (x == "costs" or rng.random() < 0.5)]
        stack, free = [("derivative", None)] if mode else [], list(rng.permutation(rank))
        for _ in range(pick(rng, 0, 0, 1, 1, 2)):
            kind = pick(rng, "vmap", "vmap", "scan", "checkpoint")
            if kind == "checkpoint":
                stack.append((kind, None))
            elif len(free) > (name in GOALS[1:]) and (kind == "vmap" or batch[free[-1]] < 2000):
                stack.append((kind, int(free.pop())))
                if rng.random() < 0.25 and any(shapes[x][stack[-1][1]] > 1 for x in names[1:]):
                    shapes["costs"][stack[-1][1]] = 1
        stack = [stack[i] for i in rng.permutation(len(stack))]
        return cls(
            name,
            pick(
                rng,
                np.float32,
                np.float32,
                np.float32,
                np.float64,
                np.float64,
                np.float16,
                jnp.bfloat16,
            ),
            tuple(batch),
            length,
            int(rng.integers(rank + 1)),
            shapes,
            options,
            mode,
            moving if mode else [],
            stack,
            is_jitted=len(stack) > 1 or any(x == "scan" for x, _ in stack) or rng.random() < 0.8,
            is_strict=rng.random() < 0.3,
            on_mesh=rng.random() < 0.2,
        )

    @property
    def working(self):
        return np.float64 if self.dtype is np.float64 else np.float32

    @property
    def sign(self):
        return -1 if self.options.get("maximize", True) else 1

    @property
    def pooled(self):
        """The batch axes that `calibrate` and `coverage` reduce."""
        mapped = [axis for _, axis in self.stack]
        return tuple(
            i for i in range(len(self.batch)) if self.name in GOALS[1:] and i not in mapped
        )

    @property
    def result_shape(self):
        batch = (1 if i in self.pooled else n for i, n in enumerate(self.batch))
        return (*batch, self.length if self.name in WEIGHTS else 1)

    def compiled(self):
        """A function of the arguments and a direction, all with the candidates last."""
        axes = list(range(len(self.batch)))
        axes.insert(self.axis, -1)
        f = self._call
        for kind, axis in self.stack:
            f = self._derivative(f) if kind == "derivative" else _transformed(f, kind, axis)
        f = (jax.jit if self.is_jitted else lambda x: x)(lambda *x, f=f: f(axes, *x))

        def run(arguments, direction):
            with contextlib.ExitStack() as stack:
                stack.enter_context(jax.enable_x64(self.dtype is np.float64))
                inputs = jax.tree.map(
                    lambda x: np.moveaxis(x, -1, self.axis), (arguments, direction)
                )
                if self.on_mesh:
                    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
                    stack.enter_context(jax.set_mesh(mesh))
                    inputs = jax.tree.map(lambda x: _sharded(x, mesh), inputs)
                inputs = jax.tree.map(jnp.asarray, inputs)
                if self.is_strict:
                    stack.enter_context(jax.numpy_dtype_promotion("strict"))
                    stack.enter_context(jax.numpy_rank_promotion("raise"))
                results = jax.tree.map(np.asarray, f(*inputs))
                if self.is_strict and not any(np.isnan(x).any() for x in jax.tree.leaves(results)):
                    with jax.debug_nans():
                        f(*inputs)
                return jax.tree.map(lambda x: np.moveaxis(x, self.axis, -1), results)

        return run

    def _call(self, axes, arguments, _):
        axis, arguments = axes.index(-1), dict(arguments)
        costs = arguments.pop("costs")
        for name, x in arguments.items():
            if name not in ("where", "weights"):
                arguments[name] = x.reshape(()) if x.size == 1 else x.squeeze(axis)
            elif name == "weights" and x.size == self.length:
                arguments[name] = x.ravel()
        arguments |= self.options | {"axis": axis}
        if self.name == "softmin_gradient":
            values, pull_back = jax.vjp(lambda x: jsm.softmin(x, **arguments), costs)
            return pull_back(jnp.ones_like(values))[0], None  # A sum could be inf − inf.
        result = getattr(jsm, self.name)(costs, **arguments)
        if self.name in GOALS[1:]:
            return getattr(result, "inv_temp", result).reshape((1,) * costs.ndim), None
        return result if self.name in WEIGHTS else jnp.expand_dims(result, axis), None

    def _derivative(self, f):
        def differentiated(axes, arguments, direction):
            def g(moved):
                return f(axes, arguments | moved, None)[0]

            point = {x: arguments[x] for x in self.moving}
            if self.mode == "jvp":
                return jax.jvp(g, (point,), (direction,))
            result, pull_back = jax.vjp(g, point)
            return result, pull_back(direction.astype(result.dtype))[0]

        return differentiated


def _transformed(f, kind, axis):
    def transformed(axes, *inputs):
        if kind == "checkpoint":
            return jax.checkpoint(lambda *x: f(axes, *x))(*inputs)
        at, rest = axes.index(axis), [x for x in axes if x != axis]
        leaves, tree = jax.tree.flatten(inputs)
        mapped = {i: x for i, x in enumerate(leaves) if x.shape[at] > 1}

        def one(picked):
            slices = [picked[i] if i in picked else x.squeeze(at) for i, x in enumerate(leaves)]
            return f(rest, *jax.tree.unflatten(tree, slices))

        if kind == "vmap":
            return jax.vmap(one, at, at)(mapped)
        results = jax.lax.map(one, jax.tree.map(lambda x: jnp.moveaxis(x, at, 0), mapped))
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, at), results)

    return transformed


def _sharded(x, mesh):
    even = [i for i, n in enumerate(x.shape) if n % 2 == 0]
    spec = PartitionSpec(*[None] * even[0], "x") if even else PartitionSpec()
    return jax.device_put(x, NamedSharding(mesh, spec))


def draw_input(rng, program, is_wild):
    """Each argument as a pool of rows, and the row that each instance takes from it.

    A large batch thus has few distinct instances, and the reference can check all of it.
    """
    size, length = max(3, POOL_ELEMENTS // max(program.length, 12)), program.length
    info, own = np.finfo(program.working), rng.integers(size, size=program.batch)
    decades = np.log10(float(jnp.finfo(program.dtype).max) * 0.999)
    reach = decades if is_wild else min(decades - 2, pick(rng, 0.5, 5))
    is_shared = any(math.prod(x) < own.size for x in program.shapes.values())
    unit = 10 ** rng.uniform(-reach, reach, (1 if is_shared else size, 1))

    def mixture(*choices, shape=(size, length)):
        kinds = rng.integers(len(choices), size=(size, 1))
        return np.select(
            [kinds == i for i in range(len(choices))], [np.broadcast_to(x, shape) for x in choices]
        )

    def chance(*shares):
        return rng.random((size, length)) < rng.choice(shares, (size, 1))

    def spread(low, high, width=1):
        return 10 ** rng.uniform(low, high, (size, width))

    def per_row(*choices):
        return mixture(*choices, shape=(size, 1))

    one = np.arange(length) == rng.integers(length, size=(size, 1))
    uniform, normal = rng.random((size, length)), rng.normal(size=(size, length))
    costs = mixture(
        uniform,
        normal,
        np.exp(3 * normal),
        np.floor(3 * uniform),
        0 * uniform,
        1.0 * ~one,
        np.where(one, 0, 1 + uniform),
        np.where(one, 50, uniform / 1000),
        uniform * spread(-2, 1),
    )
    costs = (costs + per_row(0, 0, 0, -3, 3e4, normal[:, :1] * 100)) * unit
    if is_wild:
        largest = 10**decades
        extreme = mixture(uniform * largest, -uniform * largest, spread(-decades, decades, length))
        costs = np.where(chance(0, 0, 0, 0.3, 1), extreme, costs)
        # Costs that differ by more than the largest number are beyond a stated limit.
        costs = np.clip(costs, -largest, largest)
        costs = np.minimum(costs, costs.min(-1, keepdims=True) + largest * 0.99)
    costs = np.where(abs(costs) < info.tiny / info.eps * 4, 0, costs)
    costs = np.where(chance(*[0] * 12, 0.1, 0.5, 1) | (~one & chance(*[0] * 20, 1)), inf, costs)

    depth = 30 if is_wild else 9
    weights = mixture(
        1,
        rng.random((size, length)),
        spread(-depth, 0, length),
        np.where(one, 1, spread(-depth, 0)),
        np.where(costs == costs.min(-1, keepdims=True), spread(-depth, 0), 1),
    )
    weights = np.where(chance(0, 0, 0, 0.3) & ~one, 0, weights)
    weights *= per_row(1, spread(-5, np.log10(info.max) - 1 if is_wild else 5))
    where = mixture(True, ~chance(0.1, 0.5), ~chance(0.1, 0.9), one, ~one, ~chance(0, 0, 1)) > 0

    limits = [0, info.smallest_subnormal * 1000, info.tiny, info.max, inf] if is_wild else [0, inf]
    inv_temp = per_row(
        *(spread(-1, 2) / unit for _ in range(3)),
        spread(-9, 9) / unit,
        rng.choice(limits, (size, 1)),
        spread(-reach, reach),
    )
    mean = np.where(costs < inf, costs - costs.min(-1, keepdims=True), 0).mean(-1, keepdims=True)
    near_one = 1 - spread(np.log10(info.eps) - 1, 0)
    tol = per_row(
        spread(-2, 0.5) * unit, spread(-2, 0) * mean, spread(-9, 2) * unit, mean * near_one
    )
    tol = np.where(tol > 0, tol, unit)
    if program.options.get("criterion") in ("kl", "entropy"):
        tol = per_row(
            spread(-6, 2),
            spread(-2, 0.5),
            np.log(length + 1.0 * (length == 1)) * near_one.clip(0.1),
        )
    if program.options.get("criterion") == "ess":
        tol = per_row(
            spread(-4, 0), spread(-1, 0), near_one.clip(0.1), rng.choice([0.25, 0.5, 1], (size, 1))
        )
    pools = {
        "costs": costs,
        "weights": weights,
        "where": where,
        "inv_temp": inv_temp,
        "tol": np.clip(tol, info.tiny * 256, info.max),
        "rtol": per_row(spread(-2, 0), spread(-6, 1), near_one.clip(0.1)),
    }

    indices = {}
    for name, shape in program.shapes.items():
        is_own = tuple(shape) == program.batch
        indices[name] = own if is_own else rng.integers(size if name == "costs" else 2, size=shape)
    if program.shapes["costs"] != list(program.batch):
        indices = {name: x % 12 for name, x in indices.items()}
    if not program.is_strict:
        for name in ("costs", "weights"):
            if "where" in indices and indices["where"] is indices.get(name):
                pools[name] = np.where(
                    where, pools[name], rng.choice([nan, -inf, -1e4], where.shape)
                )
        if program.is_jitted and rng.random() < 0.2:
            spared = ["where", "inv_temp"] if program.name == "coverage" else ["where"]
            name = pick(rng, *(x for x in indices if x not in spared))
            bad = pick(rng, nan, -inf)
            if name == "costs" and program.name not in GOALS:  # The operators have a limit at −inf.
                bad = nan
            pools[name][rng.integers(size), rng.integers(pools[name].shape[1])] = bad
    pools["costs"] = program.sign * pools["costs"]
    types = {"costs": program.dtype, "where": bool}
    return {x: pools[x].astype(types.get(x, program.working)) for x in indices}, indices
