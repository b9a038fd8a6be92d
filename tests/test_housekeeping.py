import functools
import os
import subprocess
import sys

import pytest

import rem_tsrl
from rem_tsrl import cache, errors, imports, progress
from tests import helpers


def test_a_log_file_gets_periodic_plain_lines(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with progress.create_progress_bar(name="policy", total=1000) as bar:
        for _ in range(1000):
            bar.update()
    assert capsys.readouterr().err.partition(" [")[0] == "policy: 100% 1000/1000"
    monkeypatch.setattr(progress, "_LINE_INTERVAL_SECONDS", 0)
    list(progress.create_progress_bar(range(3), "phase"))
    output = capsys.readouterr().err
    assert [line.split()[2] for line in output.split("\n")[:-1]] == ["1/3", "2/3", "3/3", "3/3"]
    assert "\r" not in output


def test_a_class_is_found_in_the_registry_or_imported():
    find_class = functools.partial(
        imports.find_class, registry={"plain": dict}, base=dict, description="mapping"
    )
    assert (find_class("plain"), find_class("collections:Counter").__name__) == (dict, "Counter")
    with pytest.raises(errors.InputError, match="Unknown mapping 'plane'. Did you mean plain"):
        find_class("plane")
    for name in ("collections:deque", "os:getcwd"):
        with pytest.raises(errors.InputError, match=f"{name} is not a subclass of dict"):
            find_class(name)


def test_the_oldest_programs_are_evicted_beyond_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("REM_TSRL_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MAX_COMPILATION_CACHE_BYTES", 25)
    cache.prepare_compilation_cache().mkdir()
    for age in range(4):
        (file := tmp_path / "xla" / str(age)).write_bytes(bytes(10))
        os.utime(file, (1000 - age, 1000 - age))
    assert sorted(file.name for file in cache.prepare_compilation_cache().iterdir()) == ["0", "1"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's memory maps")
@pytest.mark.parametrize(
    "entry_point", [functools.partial(helpers.train, "bc"), rem_tsrl.load_policy]
)
def test_a_long_python_session_frees_its_programs_before_it_runs_out_of_maps(
    tmp_path, monkeypatch, entry_point
):
    def count_maps():
        return len(cache._MEMORY_MAPS_PATH.read_bytes().splitlines())

    helpers.train("bc", tmp_path)
    monkeypatch.setattr(cache, "_MAX_MEMORY_MAPS", limit := count_maps() - 100)
    entry_point(tmp_path)  # The run is done, so nothing is compiled again.
    assert count_maps() < limit


def test_unreadable_cached_programs_are_replaced(tmp_path):
    program = (
        "import jax; from rem_tsrl import cache; cache.evict_compiled_programs()\n"
        "for function in jax.lax.sin, jax.lax.cos, jax.lax.exp: function(1.0)"
    )
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}

    def run_program():
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stderr

    run_program()
    paths = sorted(tmp_path.glob("*-cache"))
    contents = [paths[0].read_bytes()[:100], b"", b"not a program"]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    assert b"Error reading" not in run_program()
    assert all(path.stat().st_size > 100 for path in paths)
