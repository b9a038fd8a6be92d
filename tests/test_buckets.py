"""Against gcp-storage-emulator on loopback, which these tests start themselves."""

import gzip
import http.server
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import buckets, errors, files, load_dataset, locks
from rem_tsrl.data import writer
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir
from tests import helpers
from tests.data import formats, test_minari

OUTAGE_SECONDS = float(os.environ.get("REM_TSRL_TEST_OUTAGE", 3))


class Emulator:
    def __init__(self, directory):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port, self.directory = probe.getsockname()[1], directory
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        options = ["--host=127.0.0.1", f"--port={self.port}", "--default-bucket=b", "--quiet"]
        command = [sys.executable, "-m", "gcp_storage_emulator", "start", *options]
        self.process = subprocess.Popen(command, cwd=self.directory)

    def stop(self):
        # It serves one request at a time, so with this connection open no write is in progress.
        with socket.create_connection(("127.0.0.1", self.port)):
            time.sleep(0.5)
            self.process.kill()
            self.process.wait()


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    (server := Emulator(tmp_path_factory.mktemp("cloud"))).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server
    server.process.kill()


@pytest.fixture
def bucket(emulator, tmp_path):
    return files.resolve_path(f"gs://b/{tmp_path.name} #1")


def upload_directory(directory, bucket):
    for file in filter(os.path.isfile, directory.rglob("*")):
        (bucket / str(file.relative_to(directory))).write_bytes(file.read_bytes())


def test_every_reader_reads_a_bucket_like_a_local_directory(tmp_path, bucket):
    arrays = helpers.create_arrays()
    np.savez(tmp_path / "a.npz", **arrays)
    np.save(tmp_path / "a.npy", arrays)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(arrays)
    (tmp_path / "tables").mkdir()
    rows = "".join(f"{t},{t % 3 / 2},{-t}\n" for t in range(20))
    (tmp_path / "tables/a.csv").write_text(f"x,action,reward\n{rows}")
    formats.write_shard(
        tmp_path / "rlu/run_1-00000-of-00001", [formats.serialize_atari_episode([5, 6, 7])]
    )
    formats.write_dopamine(tmp_path / "dopamine", 0, [0, 0, 0, 1, 2, 3], [3], 6)
    test_minari.write_hdf5(tmp_path / "hdf5")
    test_minari.write_arrow(tmp_path / "arrow")
    rem_tsrl.convert(arrays, tmp_path / "rlds")
    upload_directory(tmp_path, bucket)
    names = "a.npz a.npy a.hdf5 tables tables/a.csv rlu/run_1 dopamine hdf5 arrow rlds"
    for name in names.split():
        helpers.assert_same_episodes(load_dataset(bucket / name), load_dataset(tmp_path / name))
    helpers.assert_same_episodes(
        load_dataset(rem_tsrl.convert(arrays, bucket / "out")), load_dataset(arrays)
    )
    with pytest.raises(errors.InputError, match="no such file"):
        load_dataset(bucket / "b.npz")
    with pytest.raises(errors.InputError, match="Bucket names must"):
        load_dataset("gs://-b/a.npz")
    with pytest.raises(errors.InputError, match="no such bucket"):
        load_dataset("gs://another/a.npz")


def train_with_emulator(host, *arguments, **settings):
    os.environ["STORAGE_EMULATOR_HOST"] = host
    helpers.train(*arguments, **settings)


@pytest.mark.long
def test_a_streamed_run_survives_five_kills_and_an_outage(tmp_path, emulator, bucket):
    rem_tsrl.convert(helpers.create_arrays_for("rem"), tmp_path / "dataset")
    upload_directory(tmp_path, bucket)
    settings = {"steps": 200, "data_memory_gb": 4e-6, "checkpoint_every": 20, "log_every": 7}
    helpers.train("rem", tmp_path / "uninterrupted", tmp_path / "dataset", **settings)
    context, workdir = multiprocessing.get_context("forkserver"), Workdir(bucket / "run")
    context.set_forkserver_preload(["tests.helpers", "rem_tsrl.workflows.train"])
    arguments, last_update = (emulator.url, "rem", str(workdir), str(bucket / "dataset")), None
    for attempt in range(6):
        process = context.Process(target=train_with_emulator, args=arguments, kwargs=settings)
        process.start()
        while process.is_alive() and checkpoints.find_latest_update(workdir) in (None, last_update):
            time.sleep(0.02)
        if attempt < 5:
            time.sleep(0.03 * attempt)
            process.kill()
        else:
            emulator.stop()
            time.sleep(OUTAGE_SECONDS)
            assert process.is_alive()
            emulator.start()
        process.join()
        assert process.exitcode == (-9 if attempt < 5 else 0)
        last_update = checkpoints.find_latest_update(workdir)
    assert workdir.read_run_config().data.streamed
    helpers.assert_same_run(workdir.path, tmp_path / "uninterrupted")
    assert [path.name for path in workdir.checkpoints.iterdir()] == ["200"]
    assert any(b"policy/loss" in f.read_bytes() for f in (bucket / "run/events/seed_0").iterdir())


def test_a_sweep_and_its_report(tmp_path, bucket):
    np.savez(tmp_path / "dataset.npz", **helpers.create_arrays_for("dqn"))
    trial = helpers.get_tiny_settings("dqn", algo="dqn", data=tmp_path / "dataset.npz")
    trials = [trial | {"data": "absent.npz"}, trial | {"env": "CartPole-v1", "eval_episodes": 1}]
    assert [result["status"] for result in rem_tsrl.sweep(trials, bucket)] == ["failed", "done"]
    rem_tsrl.report(bucket, out=bucket / "report.html")
    assert "absent.npz: there is no such file" in (bucket / "report.md").read_text()


@pytest.mark.parametrize("other_machine", [False, True])
def test_a_second_writer_is_rejected(bucket, monkeypatch, tmp_path, other_machine):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.1)
    with Workdir(bucket).acquire_lock():
        if other_machine:
            monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        with pytest.raises(errors.BusyError, match="already running"):
            helpers.train("dqn", bucket)
    assert not bucket.exists()


def test_an_owner_with_an_expired_lease_cannot_write(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.5)
    with (first := Workdir(bucket)).acquire_lock():
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        with (second := Workdir(bucket)).acquire_lock():
            second.write_text("note", "second")
            with pytest.raises(errors.BusyError, match="taken over"):
                first.write_text("note", "first")
    assert (bucket / "note").read_text() == "second"


def test_a_conversion_that_lost_its_lease_leaves_the_next_one_intact(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.5)
    write = writer.Writer.write

    def write_after_takeover(*arguments):
        monkeypatch.setattr(writer.Writer, "write", write)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        rem_tsrl.convert(helpers.create_arrays(seed=1), bucket)
        return write(*arguments)

    monkeypatch.setattr(writer.Writer, "write", write_after_takeover)
    with pytest.raises(errors.BusyError, match="taken over"):
        rem_tsrl.convert(helpers.create_arrays(), bucket)
    helpers.assert_same_episodes(load_dataset(bucket), load_dataset(helpers.create_arrays(seed=1)))


def test_an_access_error_is_one_line():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        host = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{server.server_port}"}
        result = helpers.run_cli("inspect", "--data=atari/Pong/1", env=os.environ | host)
        server.shutdown()
    (line,) = result.stderr.splitlines()
    assert "gs://rl_unplugged/atari_episodes_ordered/Pong: access is denied (403" in line
    assert result.returncode == 1


def test_an_object_with_gzip_content_encoding_is_decompressed(monkeypatch):
    """The emulator sends no Content-Encoding header, so this test has its own server."""
    content = "".join(f"{t},{t % 3 / 2},{-t}\n" for t in range(500)).encode()
    stored = gzip.compress(content)
    metadata = {"size": len(stored), "contentEncoding": "gzip", "generation": 1}
    metadata |= {"name": "a.csv", "updated": "2025-01-01T00:00:00.000Z"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start, end = self.headers.get("Range", f"0-{len(stored)}").split("=")[-1].split("-")
            is_download = "alt=media" in self.path
            self.send_response(200)
            if is_download:
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            body = stored[int(start) : int(end) + 1]
            self.wfile.write(body if is_download else json.dumps(metadata).encode())

    monkeypatch.setattr(buckets, "_BLOCK_BYTES", 1000)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        path = files.resolve_path("gs://b/a.csv")
        with files.open_local_copy(path) as copy:
            assert copy.read_bytes() == path.read_bytes() == content
        server.shutdown()
