import functools
import hashlib
import http.server
import io
import threading

import numpy as np
import pytest

from rem_tsrl import envs, errors, load_dataset
from rem_tsrl.data import catalogue
from tests import helpers
from tests.data import formats, test_minari, test_rlds

NAME = "d4rl-10k/hopper-medium-v2"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server with one catalogue file. Each request consumes one of its `faults`."""
    content = io.BytesIO()
    np.save(content, helpers.create_arrays())
    body = content.getvalue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            fault = server.faults.pop() if server.faults else ""
            self.send_response(403 if fault == "forbidden" else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write({"truncated": body[:1000], "modified": body[::-1]}.get(fault, body))

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.faults, server.request_count, server.url = (
        [],
        0,
        f"http://127.0.0.1:{server.server_port}",
    )
    monkeypatch.setenv("REM_TSRL_CACHE", str(tmp_path))
    monkeypatch.setattr(
        catalogue, "list_downloads", lambda: {NAME: ("data.npy", hashlib.sha256(body).hexdigest())}
    )
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("forbidden", "403"), ("truncated", "IncompleteRead"), ("modified", "SHA256")],
)
def test_a_failed_download_leaves_nothing_and_a_retry_is_cached(tmp_path, mirror, fault, cause):
    mirror.faults = [fault]
    with pytest.raises(errors.InputError, match=f"{mirror.url}/data.npy.*{cause}"):
        load_dataset(NAME, data_root=mirror.url)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    for _ in range(2):
        dataset = load_dataset(NAME, data_root=mirror.url)
    assert (mirror.request_count, dataset.env, dataset.name) == (2, "d4rl/hopper", NAME)
    helpers.assert_same_episodes(dataset, load_dataset(helpers.create_arrays()))


@pytest.mark.parametrize("fault", ["forbidden", "truncated", "modified"])
def test_second_mirror_is_a_fallback_with_the_same_checksum(mirror, monkeypatch, fault):
    templates = [f"{mirror.url}/first/{{path}}", f"{mirror.url}/second/{{name}}"]
    monkeypatch.setitem(catalogue._MIRRORS, "d4rl-10k", templates)
    mirror.faults = ["modified", fault]
    with pytest.raises(errors.InputError, match="(?s)first/data.npy.*second/data.npy: SHA256"):
        load_dataset(NAME)
    mirror.faults = [fault]
    helpers.assert_same_episodes(load_dataset(NAME), load_dataset(helpers.create_arrays()))


def test_a_minari_name_is_read_from_the_local_directory_or_downloaded(tmp_path, monkeypatch):
    remote = tmp_path / "hub/toys/resolve/main"
    test_minari.write_hdf5(remote / "car/good-v0")
    test_minari.write_arrow(remote / "car/arrow-v1/data")
    monkeypatch.setenv("REM_TSRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(remote))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "hub")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(catalogue, "_MINARI_URL", f"http://127.0.0.1:{server.server_port}")
        for name in ("car/good-v0", "car/arrow-v1"):
            downloaded = load_dataset(f"minari/toys/{name}")
            helpers.assert_same_episodes(downloaded, load_dataset(f"minari/{name}"))
        test_minari.write_hdf5(tmp_path / "hub/plain-v0/resolve/main")  # It has no namespace.
        test_minari.write_hdf5(remote / "local-v0")
        helpers.assert_same_episodes(
            load_dataset("minari/plain-v0"), load_dataset("minari/local-v0")
        )
        with pytest.raises(errors.InputError, match="404"):
            load_dataset("minari/toys/car/bad-v0")
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("d4rl/hoper-medium-v2", "d4rl/hopper-medium-v2"),
        ("atari/pong/1", "atari/Pong/1"),
        ("atari/Pong/6", "atari/Pong/5"),
    ],
)
def test_misspelled_name_suggests_the_closest_match(name, nearest):
    with pytest.raises(errors.InputError, match=f"Did you mean.*{nearest}"):
        load_dataset(name)


def test_names_and_checksums_match_the_real_files(real_data):
    downloads = catalogue.list_downloads()
    assert sum(name.startswith("d4rl-10k/") for name in downloads) == 14
    for path in (real_data / "d4rl_10k").glob("*.npy"):
        name = f"d4rl-10k/{path.name.partition('-ratio')[0]}"
        assert downloads[name] == (path.name, hashlib.sha256(path.read_bytes()).hexdigest())
        env = load_dataset(name, data_root=path.parent).env
        assert name.startswith(env.replace("d4rl/", "d4rl-10k/") + "-")


def test_every_downloadable_dataset_has_a_simulator_with_reference_returns():
    for name in catalogue.list_downloads():
        assert envs.get_reference_returns(catalogue._infer_env(name)), name


def test_a_tfds_name_opens_the_prepared_dataset(tmp_path, tfds):
    formats.write_tfds(
        tfds,
        tmp_path,
        "toy",
        test_rlds.SCALAR_FEATURES,
        {"train": [test_rlds.create_steps([0, 1], False)]},
    )
    assert helpers.list_transitions(load_dataset("tfds:toy", data_root=tmp_path)) == [
        (0, 10, 1, False, 1)
    ]
