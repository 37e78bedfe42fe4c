"""One compiled function, called with arguments that differ in more than their shapes."""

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


def test_each_structure_gets_its_own_result():
    def signed(nest):
        return nest["plus"] if "plus" in nest else -nest["minus"]

    call, one = backend.compiled(signed, xla=False), np.ones(1, np.float32)
    assert [float(call({key: one})[0]) for key in ("plus", "minus")] == [1, -1]


@pytest.mark.parametrize("kind", [float, int, np.float32, np.int32])
def test_a_number_is_an_argument_and_not_a_constant(kind):
    call = backend.compiled(lambda x: x + x, xla=False)
    assert [backend.to_numpy(call(kind(x))).item() for x in (1, 2)] == [2, 4]
