"""Side-by-side timing."""

import time

import jax
import numpy as np

ROUNDS = 5
BURST_SECONDS = 0.04
PATIENCE_SECONDS = 1.0  # A contender stops once it has used this much.


def compile_timed(function, *arguments):
    """A call of the jitted function, its cold compile time, and its temporary bytes."""
    jitted = jax.jit(function)
    start = time.perf_counter()
    compiled = jitted.lower(*arguments).compile()
    seconds = time.perf_counter() - start
    return lambda: jitted(*arguments), seconds, compiled.memory_analysis().temp_size_in_bytes


def race(calls, rounds=ROUNDS):
    """Each call's median seconds. They take turns, so a slow spell of the machine hits all."""
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if sum(map(sum, samples[name])) < PATIENCE_SECONDS:
                time.sleep(0.02)  # Lets the last contender's threads stop spinning.
                samples[name].append(_burst(call))
    return {name: np.median([np.median(x) for x in bursts]) for name, bursts in samples.items()}


def _burst(call):
    seconds = []
    while sum(seconds) < BURST_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return seconds
