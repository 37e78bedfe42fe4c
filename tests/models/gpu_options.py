"""Compiles with the options of a GPU. JAX checks their names and types on a CPU too."""

import jax

from exarl_lite.backend.jax import GPU_OPTIONS

print(jax.jit(lambda x: x + 1).lower(1.0).compile(GPU_OPTIONS)(2.0))
