"""One compiled function, called with arguments that differ in more than their shapes."""

import keras
import numpy as np
import pytest
from keras import ops

from exarl_lite.backend import interface as backend

LARGE = 5000  # numbers, which go in apart from the small arrays


@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize("convert", [np.array, ops.convert_to_tensor], ids=["arrays", "tensors"])
def test_each_dtype_and_shape_gets_its_own_result(size, convert):
    call = backend.compiled(lambda x: ops.concatenate([x, x]), xla=False)
    for dtype, count in (("float32", size), ("int32", size), ("bool", size), ("bool", size + 1)):
        given = np.arange(count).astype(dtype)
        np.testing.assert_array_equal(call(convert(given)), np.tile(given, 2), strict=True)


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="JAX may share an array's memory")
def test_a_result_does_not_change_with_the_array_that_was_given():
    call = backend.compiled(lambda x: x, xla=False)
    memory = np.zeros(LARGE + 16, np.float32)
    given = memory[-memory.ctypes.data % 64 // 4 :][:LARGE]  # only aligned memory can be shared
    result = call(given)
    given += 1
    assert not backend.to_numpy(result).any()


def test_each_structure_gets_its_own_result():
    def signed(nest):
        return nest["plus"] if "plus" in nest else -nest["minus"]

    call, one = backend.compiled(signed, xla=False), np.ones(1, np.float32)
    assert [float(call({key: one})[0]) for key in ("plus", "minus")] == [1, -1]


@pytest.mark.parametrize("kind", [float, int, np.float32, np.int32])
def test_a_number_is_an_argument_and_not_a_constant(kind):
    call = backend.compiled(lambda x: x + x, xla=False)
    assert [backend.to_numpy(call(kind(x))).item() for x in (1, 2)] == [2, 4]


@pytest.mark.parametrize("xla", [True, False])
@pytest.mark.parametrize("units", [2, 7])
def test_a_kernels_gradient_is_right_inside_and_outside_a_loop(units, xla):
    """Under XLA it is written anew, in one way for a narrowing layer and another for the rest."""
    rng = np.random.default_rng(units)
    x, kernel = rng.normal(size=(3, 5, 4)), rng.normal(size=(4, units))

    def gradient(x, kernel):
        def total(kernel):
            _, looped = backend.scan(lambda c, row: (c, ops.matmul(row, kernel)), ops.zeros(1), x)
            chained = ops.matmul(ops.matmul(x[0], kernel), ops.transpose(kernel))
            return ops.sum(ops.sin(looped)) + ops.sum(ops.sin(chained)), ()

        return backend.value_and_gradient(total, kernel)[1]

    found = backend.compiled(gradient, xla=xla)(x.astype("float32"), kernel.astype("float32"))
    rows, slope = x.reshape(-1, 4), np.cos(x[0] @ kernel @ kernel.T)
    expected = rows.T @ np.cos(rows @ kernel) + (x[0].T @ slope + slope.T @ x[0]) @ kernel
    np.testing.assert_allclose(backend.to_numpy(found), expected, rtol=1e-3, atol=1e-3)
