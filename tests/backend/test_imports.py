"""On the command line, most of TensorFlow's namespaces load only when they are used."""

import subprocess
import sys

import pytest

from tests.support import ROOT

GRADIENTS = """
import sys
from exarl_lite.backend import startup
startup.owns_process = bool(sys.argv[1])
startup.choose_backend("tensorflow")
startup.start_keras()
import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry

assert ("tensorflow.lite.python.lite" in sys.modules) != startup.owns_process
assert tf.compat.v1.placeholder  # which Keras uses to build any model
assert not (startup.owns_process and "tensorflow.python.keras" in sys.modules)
known = set(_gradient_registry.list())
for use in "signal.fft random.normal nn.relu image.resize linalg.svd sparse.add".split():
    space, name = use.split(".")
    assert callable(getattr(getattr(tf, space), name))
assert tf.compat.v1.Session and tf.lite.TFLiteConverter and not hasattr(tf.nn, "absent")
from requests.adapters import HTTPAdapter  # its package must load first
from scipy.signal.windows import hann
import tensorflow.compat.v1
from tensorflow.compat.v1.train.experimental import FixedLossScale
from tensorflow.keras import layers
print(*sorted(known))
"""


@pytest.mark.slow
def test_deferred_namespaces_work_and_lose_no_gradient():
    deferred, whole = (
        set(subprocess.check_output([sys.executable, "-c", GRADIENTS, x], cwd=ROOT).split())
        for x in ("yes", "")
    )
    assert len(whole) > 500  # the rest come with the debugger and with TensorFlow Lite
    assert all(x.startswith((b"Debug", b"AudioMicrofrontend")) for x in whole - deferred)
