import gc
import inspect
import os
import re

import jax
import numpyro
import pytest

from numpyro_bnp.runtime import compiled, disk_cache

# This jax still has the earlier code generator, which compiles in two thirds of the time.
if jax.__version_info__ < (0, 11) and "optimization_level=0" in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
gc.set_threshold(50_000)  # tracing makes millions of objects, and seldom a cycle of garbage
numpyro.set_host_device_count(3)
numpyro.enable_validation(True)
os.environ.setdefault(disk_cache.VARIABLE, "off")  # the user's own folder is not for tests


def _without_forms(patches):
    """A form takes the package's code to be fixed, so a test that patches it must trace anew."""
    with pytest.MonkeyPatch.context() as patch:
        if patches:
            patch.setattr(compiled, "_known_trace", lambda form: None)
            patch.setattr(compiled, "_keep_trace", lambda form, trace: None)
        yield


@pytest.fixture(autouse=True, scope="module")
def trace_anew_in_modules_that_patch(request):
    source = inspect.getsource(request.module)
    yield from _without_forms(re.search(r"\bmock\b|MonkeyPatch", source))


@pytest.fixture(autouse=True)
def trace_anew_in_tests_that_patch(request):
    yield from _without_forms("monkeypatch" in request.fixturenames)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
