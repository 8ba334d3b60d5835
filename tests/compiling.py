"""Cheaper compilation."""

import functools

import jax

# For tests of logic rather than rounding, where compiling is most of the time.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
