"""Downloads files over HTTP into the cache directory."""

import logging
import pathlib
import sys
from collections.abc import Sequence

from rem_tsrl import cache, errors, progress

_READ_TIMEOUT_SECONDS = 30


def download_file(urls: Sequence[str], name: str, sha256: str = "") -> pathlib.Path:
    """Returns the path of a cached file, which is created only once its download is complete.

    Args:
        urls: The mirrors, in the order in which they are tried.
        name: The file's path relative to the cache's `data` directory.
        sha256: The expected checksum in hexadecimal, if one is published.
    """
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    path = cache.get_directory() / "data" / name
    checksum = f"sha256:{sha256}" if sha256 else None
    failures = []
    for url in urls:
        with progress.create_progress_bar(
            name=path.name, unit="B", unit_scale=True, delay=2, total=1
        ) as progress_bar:
            downloader = pooch.HTTPDownloader(progress_bar, timeout=_READ_TIMEOUT_SECONDS)
            try:
                pooch.retrieve(url, checksum, path.name, path.parent, downloader=downloader)
                return path
            except (OSError, ValueError) as error:  # A checksum mismatch is a ValueError.
                failures.append(f"{url}: {error}")
        if url != urls[-1]:
            print(f"{failures[-1]}\nTrying another mirror.", file=sys.stderr)
    raise errors.InputError("\n  ".join(failures))
