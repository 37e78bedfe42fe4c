"""Replaces slow parts of a run, in the tests' own process and in every Python that it starts.

Environment variables switch the stand-in learner and the learning curve, because child processes
and MPI ranks inherit them. TensorFlow's stack traces are always replaced.
A module is patched only when the product imports it, so a process imports nothing earlier than it
would without these hooks.
"""

import contextlib
import functools
import gc
import importlib.machinery
import os
import sys

LEARNER = "TESTS_USE_STAND_IN_LEARNER"
NO_CURVE = "TESTS_SKIP_LEARNING_CURVE"


@contextlib.contextmanager
def switched(variable, *, on):
    before = os.environ.get(variable, "")
    os.environ[variable] = "1" * on
    try:
        yield
    finally:
        os.environ[variable] = before


def _patch_assembly(assembly):
    real = assembly.make_learning

    @functools.wraps(real)
    def make_learning(settings, specs, replicas, *rest, **named):
        if os.environ.get(LEARNER):
            from tests.stand_in import learner

            if learner.can_stand_in(settings, specs):
                return learner.make_learning(settings, specs, replicas)
        return real(settings, specs, replicas, *rest, **named)

    assembly.make_learning = make_learning


def _patch_summary_file(summary_file):
    real = summary_file.draw_curve

    def draw_curve(run_dir):
        if not os.environ.get(NO_CURVE):
            real(run_dir)

    summary_file.draw_curve = draw_curve


def _patch_stacks(tf_stack):
    """TensorFlow notes the Python stack at every operation that it traces. No test reads it."""
    tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)


_PATCHES = {
    "tensorflow.python.util.tf_stack": _patch_stacks,
    "exarl_lite.run.assembly": _patch_assembly,
    "exarl_lite.run.output.summary_file": _patch_summary_file,
}


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _PATCHES[module.__name__](module)


class _PatchingFinder:
    def find_spec(self, name, path, target=None):
        if name not in _PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = _PatchingLoader(name, spec.origin)
        return spec


def install():
    assert not _PATCHES.keys() & sys.modules.keys(), "It is too late to patch an imported module."
    sys.meta_path.insert(0, _PatchingFinder())
    gc.set_threshold(100_000)  # tracing makes millions of objects, and few of them are garbage
