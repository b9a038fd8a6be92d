"""The cache of downloads and compiled programs."""

import contextlib
import os
import pathlib
import re
import sys
import warnings
from typing import Any

import platformdirs

_MAX_COMPILATION_CACHE_BYTES = 500_000_000
_MEMORY_MAPS_PATH = pathlib.Path("/proc/self/maps")
_MAX_MEMORY_MAPS = 40_000  # Linux allows a process 65,530.
_READ_ERROR_PATTERN = re.compile(r"Error reading persistent compilation cache entry for '(.+?)': ")


def get_directory() -> pathlib.Path:
    """Returns `REM_TSRL_CACHE` if it is set, or else the platform's cache directory."""
    return pathlib.Path(os.environ.get("REM_TSRL_CACHE") or platformdirs.user_cache_dir("rem_tsrl"))


def prepare_compilation_cache() -> pathlib.Path:
    """Deletes the least recently used compiled programs beyond the size limit.

    JAX can enforce a limit itself, but it then opens every entry at each write, under one lock.

    Returns:
        The directory for JAX's persistent compilation cache.
    """
    _install_repair_hook()
    directory, total_bytes = get_directory() / "xla", 0
    with contextlib.suppress(FileNotFoundError):  # It is absent, or another process is trimming it.
        stats = {entry.path: entry.stat() for entry in os.scandir(directory) if entry.is_file()}
        for path in sorted(stats, key=lambda p: -max(stats[p].st_atime, stats[p].st_mtime)):
            total_bytes += stats[path].st_size
            if total_bytes > _MAX_COMPILATION_CACHE_BYTES:
                os.unlink(path)
    return directory


def evict_compiled_programs() -> None:
    """Clears JAX's in-memory caches before their memory maps reach the limit that stops XLA.

    With a persistent compilation cache, it also arranges for unreadable entries to be replaced.
    """
    import jax  # Commands that do not need JAX import this module too.

    if jax.config.jax_compilation_cache_dir:
        _install_repair_hook()
    path = _MEMORY_MAPS_PATH
    if path.exists() and path.read_bytes().count(b"\n") > _MAX_MEMORY_MAPS:
        jax.clear_caches()


class _RepairHook:
    """A `warnings.showwarning` that deletes a cached program when JAX warns that it is unreadable.

    JAX then compiles the program and stores it. It never overwrites an entry, so one that a killed
    process left truncated would otherwise be recompiled in every run.
    """

    def __init__(self) -> None:
        self._show_warning = warnings.showwarning

    def __call__(self, message: Any, *arguments: Any, **keywords: Any) -> None:
        if match := _READ_ERROR_PATTERN.match(str(message)):
            directory = pathlib.Path(sys.modules["jax"].config.jax_compilation_cache_dir)
            with contextlib.suppress(OSError):  # The warning is shown for a read-only cache.
                # The warning has the program's name but not its hash, so all its entries go.
                for path in directory.iterdir():
                    if path.name.startswith(f"{match[1]}-"):
                        path.unlink(missing_ok=True)
                return
        self._show_warning(message, *arguments, **keywords)


def _install_repair_hook() -> None:
    if not isinstance(warnings.showwarning, _RepairHook):
        warnings.showwarning = _RepairHook()
