"""The persistent cache of compiled functions, and its effect on the user's own JAX settings."""

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from phifit.engine.device import compilation, runtime


@pytest.fixture
def cache_root(cuda, tmp_path, monkeypatch):
    """The parent of phifit's cache directories, with JAX's default cache settings in effect."""
    defaults = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": None,
        "jax_persistent_cache_min_compile_time_secs": 1.0,
    }
    previous = {name: getattr(jax.config, name) for name in defaults}
    for name, value in defaults.items():
        jax.config.update(name, value)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "phifit"))
    reset_cache()
    yield tmp_path / "phifit"
    for name, value in previous.items():
        jax.config.update(name, value)
    reset_cache()


def compile_and_run(factor):
    """Each call defines a new function, so that JAX's in-memory cache cannot serve it."""
    with runtime.use_device():
        return compilation.jit(lambda x: factor * x)(np.arange(3.0)).tolist()


def count_entries(directory):
    return len(list(directory.rglob("*-cache")))


def test_executables_are_loaded_from_the_cache_directory(cache_root):
    events = []

    def record_event(event, **_):
        events.append(event)

    assert compile_and_run(2) == [0, 2, 4]
    assert count_entries(cache_root) == 1
    jax.monitoring.register_event_listener(record_event)
    assert compile_and_run(2) == [0, 2, 4]
    jax.monitoring.unregister_event_listener(record_event)
    assert "/jax/compilation_cache/cache_hits" in events


def test_settings_are_restored_after_the_last_overlapping_use(cache_root):
    with runtime.use_device():
        compile_and_run(2)
        assert jax.config.jax_compilation_cache_dir.startswith(str(cache_root))
    assert jax.config.jax_compilation_cache_dir is None
    assert jax.config.jax_persistent_cache_min_compile_time_secs == 1


def test_user_configured_directory_takes_precedence(cache_root, tmp_path):
    compile_and_run(2)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "user"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compile_and_run(3)
    assert (count_entries(cache_root), count_entries(tmp_path / "user")) == (1, 1)
    assert jax.config.jax_compilation_cache_dir == str(tmp_path / "user")


def test_user_can_disable_cache(cache_root):
    jax.config.update("jax_enable_compilation_cache", False)
    compile_and_run(2)
    assert count_entries(cache_root) == 0


def test_unusable_cache_directory_is_skipped(cache_root):
    cache_root.write_text("not a directory")
    assert compile_and_run(2) == [0, 2, 4]
