import gc
import importlib
import inspect
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import exarl_lite
from exarl_lite.backend import cache
from exarl_lite.backend.startup import start_keras
from exarl_lite.config.sections import RankSettings
from exarl_lite.config.settings import Settings
from tests.stand_in import hooks

ROOT = Path(__file__).parents[1]

hooks.install()
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "tests/stand_in/site"]))
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share what they compile
    compiled_programs = tempfile.TemporaryDirectory(prefix="exarl_lite-tests-")
    os.environ[cache.VARIABLE] = compiled_programs.name
os.fsync = os.fstat  # no test can cut the power, and a run would wait for the disk many times
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # a GPU would round to 10 bits
start_keras(threads=1)  # one thread, as two test workers share two cores
if os.environ["KERAS_BACKEND"] != "tensorflow":  # it becomes the default, in this process
    for kind in (RankSettings, Settings):  # before `agents` derives its classes from them
        kind.model_fields["backend"].default = os.environ["KERAS_BACKEND"]
        kind.model_rebuild(force=True)

# A run notes which modules beside its env are imported, so none may appear before it is resumed.
importlib.import_module("tests.stand_in.learner")

REFERENCE = ROOT.parent / "shared" / "reference" / "rlax_vectors.json"


@pytest.fixture(autouse=True)
def short_collections():
    """Each would otherwise look through Keras, and through all that earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def curves_only_where_marked(request):
    """The picture at the end of a run takes longer than many a test's training."""
    with hooks.switched(hooks.NO_CURVE, on=not request.node.get_closest_marker("draws")):
        yield


@pytest.fixture(autouse=True)
def stand_in_learner_where_marked(request):
    """A fixture of a wider scope is set up before this one, so it gets the real learner."""
    with hooks.switched(hooks.LEARNER, on=bool(request.node.get_closest_marker("stand_in"))):
        yield


@pytest.fixture(autouse=True)
def traced_anew_where_patched(request, monkeypatch):
    """The cache knows the package by its files, and would not notice what a test replaces."""
    if "monkeypatch" in inspect.signature(request.function).parameters:
        monkeypatch.setattr("exarl_lite.agents.building.reuse.identity", lambda *_: None)


@pytest.fixture
def reference():
    """Test vectors from DeepMind's rlax (Apache-2.0), kept outside the project."""
    if not REFERENCE.is_file():
        pytest.skip("the reference vectors are not beside this checkout, in ../shared/reference")
    return json.loads(REFERENCE.read_text())


@pytest.fixture
def train(tmp_path):
    def run(**given):
        return exarl_lite.train(**{"output_dir": tmp_path, "quiet": True, **given})

    return run
