"""How well the layer trains, beside temperatures that were tuned for each task.

Run it as ``python -m benchmarks.layer_trials [TASK ...]``. It needs scikit-learn and Pillow.
"""

import argparse
import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tabulate import tabulate

import jsoftmin as jsm
from benchmarks.layer_tasks import SET_ASIDE, TUNING, Task
from jsoftmin import layer

SEEDS = 12
# A tuned schedule starts and ends at these multiples of the best fixed λ.
STARTS, ENDS = (1 / 64, 1 / 16, 1 / 4, 1), (2, 16, 128)


def trial(task: Task, reduce, inv_temp, state, seed):
    """The held-out loss after Adam. ``reduce(state, costs)`` gives an output and the next state."""
    data = jax.tree.map(lambda x: jnp.asarray(x, "float32"), task.data)
    size = len(jax.tree.leaves(data)[0])
    seen = size - size // 3 // task.batch * task.batch
    optimizer = optax.adam(optax.cosine_decay_schedule(task.rate, task.steps))

    def loss(params, state, rows):
        output, state = reduce(state, task.costs(params, rows))
        return task.weight_loss(params, rows, output) if task.weight_loss else output.mean(), state

    def step(carry, index):
        params, moments, state = carry
        rows = jax.tree.map(lambda x: x[index], data)
        grads, state = jax.grad(loss, has_aux=True)(params, state, rows)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, state), None

    start, order = jax.random.split(jax.random.key(seed))
    params, batches = task.init(start), jax.random.randint(order, (task.steps, task.batch), 0, seen)
    (params, _, state), _ = jax.lax.scan(step, (params, optimizer.init(params), state), batches)

    def judge(index):
        rows = jax.tree.map(lambda x: x[index], data)
        costs = task.costs(params, rows)
        if task.weight_loss:
            return task.weight_loss(params, rows, jsm.log_gibbs_weights(costs, inv_temp(state)))
        return costs.min(-1).mean() - task.reference

    return jax.lax.map(judge, jnp.arange(seen, size).reshape(-1, task.batch)).mean()


def over_seeds(function):
    """The mean over the seeds, as a function of the other arguments; +inf if a run diverged."""
    jitted = jax.jit(function)

    def mean(*arguments):
        found = np.mean([jitted(seed, *arguments) for seed in range(SEEDS)])
        return float(found) if np.isfinite(found) else np.inf

    return mean


def tuned_losses(task):
    """The hard minimum, the best fixed λ to a factor of √2, and the best geometric schedule."""
    operator = jsm.log_gibbs_weights if task.weight_loss else jsm.softmin

    @functools.cache
    @over_seeds
    def scheduled(seed, start, growth):
        def reduce(inv_temp, costs):
            return operator(costs, inv_temp), inv_temp * growth ** (1 / task.steps)

        return trial(task, reduce, lambda inv_temp: inv_temp, jnp.float32(start), seed)

    hard = None if task.weight_loss else scheduled(np.inf, 1.0)  # Hard weights have no gradient.
    grid = [4.0**k / (hard or 1) for k in range(-3, 5)]
    for factor in 2, 2**0.5, 1:
        best = min(grid, key=lambda x: scheduled(x, 1.0))
        grid = [best / factor, best, best * factor]
    schedules = (scheduled(best * a, b / a) for a, b in itertools.product(STARTS, ENDS))
    return {"fixed": scheduled(best, 1.0), "hard minimum": hard, "tuned schedule": min(schedules)}


def layer_losses(task):
    @over_seeds
    def trained(seed, settings):
        reduce = functools.partial(layer.apply, settings, training=True)
        inv_temp = functools.partial(layer.inv_temp, settings)
        return trial(task, reduce, inv_temp, layer.init(settings), seed)

    output = "log_weights" if task.weight_loss else "value"
    return {
        "no arguments": trained(layer.configure(output=output)),
        "anneal_steps": trained(layer.configure(output=output, anneal_steps=task.steps)),
    }


def task_row(make, draw, cache):
    """Each loss as a multiple of the best fixed λ's."""
    task, path = make(np.random.default_rng(draw)), cache and cache / f"{make.__name__}-{draw}.json"
    tuned = json.loads(path.read_text()) if path and path.exists() else tuned_losses(task)
    if path:
        path.write_text(json.dumps(tuned))
    fixed, losses = tuned.pop("fixed"), layer_losses(task)
    ratios = {name: loss and loss / fixed for name, loss in (tuned | losses).items()}
    return {"task": make.__name__.replace("_", " "), "steps": task.steps, **ratios}


def summary_row(name, rows):
    columns = {key: [row[key] for row in rows if row[key]] for key in list(rows[0])[2:]}
    return {"task": name, **{key: np.exp(np.log(x).mean()) for key, x in columns.items() if x}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="names in benchmarks.layer_tasks; by default all")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the tuned baselines")
    parser.add_argument("--draws", type=int, nargs="+", default=[0], help="seeds for the data")
    options, every = parser.parse_args(), []
    for title, tasks in ("Used for tuning", TUNING), ("Set aside", SET_ASIDE):
        chosen = [x for x in tasks if x.__name__ in options.tasks or not options.tasks]
        if rows := [task_row(x, draw, options.cache) for x in chosen for draw in options.draws]:
            every += rows
            table = [*rows, summary_row("geometric mean", rows)]
            print(f"### {title}\n\n{tabulate(table, 'keys', 'github', '.2f')}\n", flush=True)
    print(tabulate([summary_row("all tasks", every)], "keys", "github", ".2f"))


if __name__ == "__main__":
    main()
