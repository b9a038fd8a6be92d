import gc
import os
import pathlib
import tempfile

# Set before JAX and TensorFlow are imported. Subprocesses inherit these variables.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUMPY_RANK_PROMOTION": "raise",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
    # XLA's older code generator compiles three times as fast, but its long scans run far slower.
    "XLA_FLAGS": "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    " --xla_backend_optimization_level=1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",  # Source lines in compiled programs take time.
    "OPENBLAS_NUM_THREADS": "1",  # Its idle threads busy-wait, which slows the other workers.
    "NO_GCE_CHECK": "true",
    "MPLBACKEND": "agg",
}
os.environ.setdefault("REM_TSRL_CACHE", tempfile.mkdtemp(prefix="rem_tsrl_tests_"))
os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{os.environ['REM_TSRL_CACHE']}/xla"

# Workers that are pinned to separate CPUs are faster than thread pools that contend for all CPUs.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cpu_ids = sorted(os.sched_getaffinity(0))
    worker_count = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cpu_ids[int(worker.removeprefix("gw")) :: worker_count] or cpu_ids)

import hypothesis
import jax
import pytest

gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, and few of them are garbage.
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    """Marks the tests that need TensorFlow, and orders the slowest files first."""
    for item in items:
        if "tfds" in item.fixturenames:
            item.add_marker("rlds")
    # In this order, the workers finish at about the same time.
    slow_paths = {
        item.path
        for item in items
        if {"xla_optimizations", "module_xla_optimizations", "default_xla_flags"}
        & {*item.fixturenames}
    }
    items.sort(key=lambda item: (item.path not in slow_paths, item.path.parent.name != "training"))


@pytest.fixture(scope="session")
def real_data():
    """Returns the directory with samples of public datasets, which is not in the repository."""
    default = pathlib.Path(__file__).parents[2] / "shared" / "data"
    path = pathlib.Path(os.environ.get("REM_TSRL_TEST_DATA", default))
    if not path.is_dir():
        pytest.skip("REM_TSRL_TEST_DATA does not name a directory of real sample files")
    return path


@pytest.fixture(scope="session")
def tfds():
    """Returns TensorFlow Datasets, with its requests to Cloud Storage disabled."""
    from rem_tsrl.data.readers import tf

    module = tf.import_tfds()
    module.core.utils.gcs_utils._is_gcs_disabled = True
    module.disable_progress_bar()
    return module


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """Enables mixed precision, even on a CPU without bfloat16 instructions."""
    monkeypatch.setattr("rem_tsrl.networks.mixed_precision._HAS_INSTRUCTIONS", True)


def enable_xla_optimizations():
    """Enables XLA's optimizations, for tests that spend more time training than compiling."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


xla_optimizations = pytest.fixture(enable_xla_optimizations, name="xla_optimizations")
# A module's own fixtures are set up before those of a single test, so they need this one.
module_xla_optimizations = pytest.fixture(
    enable_xla_optimizations, scope="module", name="module_xla_optimizations"
)


@pytest.fixture
def default_xla_flags(monkeypatch):
    """Makes subprocesses compile with XLA's default flags, as a user's commands do."""
    jax.devices()  # Makes this process read XLA_FLAGS first.
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
