"""Downloads and `doctor`, against servers on the loopback address."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import pytest
from huggingface_hub import constants

from jouleroute import JouleRouteError, doctor, network
from jouleroute.backbones import sources
from jouleroute.cli import main
from jouleroute.report import quarto
from jouleroute.study import benchmarks
from standins import World

CONTENT = b'{"model_type": "bert"}'
SHA256 = hashlib.sha256(CONTENT).hexdigest()
COMMIT = "c" * 40


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """Empty caches, no waits between retries, and a failure for any other host."""
    others, look_up = [], socket.getaddrinfo

    def checked(host, *arguments, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise RuntimeError("no network in tests")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("JOULEROUTE_DATA", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setattr("pooch.core.time", type("Time", (), {"sleep": lambda seconds: None}))
    yield
    assert not others


@pytest.fixture
def point_at(monkeypatch):
    """Make this address both the Hub and BANKING77's home."""

    def point_at(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(benchmarks, "URL", url)
        return url

    return point_at


@pytest.fixture
def serve(point_at):
    """Start a server whose `answer(path)` gives a status and a body. Returns its URL and a log."""
    servers = []

    def serve(answer):
        asked = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                asked.append((self.command, self.path, self.headers["Authorization"]))
                pinned = re.findall("[0-9a-f]{40}", self.path)
                status, body = answer(self.path)
                self.send_response(status)
                self.send_header("Content-Length", len(body))
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
                self.send_header("X-Repo-Commit", pinned[0] if pinned else COMMIT)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return point_at(f"http://127.0.0.1:{server.server_port}"), asked

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def hub(path):
    """A Hub on which every model but `owner/absent` has a BERT's settings, and weights."""
    if "absent" in path:
        return 404, b""
    if "/tree/" in path:
        names = ("config.json", "model.safetensors", "onnx/config.json")
        files = [{"type": "file", "path": n, "size": len(CONTENT), "oid": "0" * 40} for n in names]
        return 200, json.dumps(files).encode()
    if path.startswith("/api/"):
        return 200, json.dumps({"id": "owner/model", "sha": COMMIT}).encode()
    return 200, CONTENT


def test_a_models_settings_come_without_its_weights_and_then_from_the_cache(serve):
    _, asked = serve(hub)
    folder = sources.locate("owner/model")
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert (folder.name, (folder / "config.json").read_bytes()) == (COMMIT, CONTENT)
    asked.clear()
    assert sources.locate("owner/model") == folder and not asked
    with pytest.raises(JouleRouteError, match="owner/absent .* HTTP 404. Check the name"):
        sources.locate("owner/absent")


def test_a_data_set_that_the_hub_refuses_is_a_message(serve):
    serve(lambda path: (403, b""))
    with pytest.raises(JouleRouteError, match="owner/tickets.*403.*Some advice"):
        network.dataset("owner/tickets", "Some advice.")


def test_a_busy_server_is_asked_again_and_never_sees_the_hubs_token(serve, tmp_path):
    statuses = iter([429, 429, 429, 200])
    url, asked = serve(lambda path: (next(statuses, 429), CONTENT))
    network.pinned_file(f"{url}/a.json", SHA256, tmp_path / "new/a.json", "")
    assert (tmp_path / "new/a.json").read_bytes() == CONTENT
    assert {token for *_, token in asked} == {None}
    with pytest.raises(JouleRouteError, match="train.csv .* answers HTTP 429.*JOULEROUTE_DATA"):
        benchmarks.banking77()


def test_a_file_with_another_hash_is_not_kept(serve, tmp_path):
    url, _ = serve(lambda path: (200, b"something else"))
    with pytest.raises(JouleRouteError, match="hash .* does not match"):
        network.pinned_file(f"{url}/a.json", SHA256, tmp_path / "new/a.json", "")
    assert not list((tmp_path / "new").iterdir())


def test_a_failed_connection_shows_its_cause(serve):
    assert "SSL" in network.outage(serve(hub)[0].replace("http:", "https:"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "refused" in network.outage(f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_a_silent_host_is_waited_for_once_whatever_is_wanted_of_it(point_at, monkeypatch):
    monkeypatch.setattr(network, "PATIENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}")
        for get in (
            lambda: sources.locate("owner/model"),
            lambda: network.dataset("owner/tickets", ""),
            benchmarks.banking77,
        ):
            with pytest.raises(JouleRouteError, match=r"cannot be reached \(.*timed out"):
                get()
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def findings(capsys):
    assert main(["doctor"]) == 0
    return {line[:17].strip(): line[18:] for line in capsys.readouterr().out.splitlines()}


def test_the_doctor_says_how_to_mend_each_thing_and_installs_nothing(
    point_at, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(doctor, "choose_device", lambda: "cpu")
    monkeypatch.setattr(quarto, "find", lambda: None)
    monkeypatch.setattr(quarto, "_install", lambda: pytest.fail("it installed Quarto"))
    with socket.socket() as closed, World(tmp_path, None):
        closed.bind(("127.0.0.1", 0))
        point_at(f"http://127.0.0.1:{closed.getsockname()[1]}")
        found = findings(capsys)
    assert found.pop("Device").startswith("cpu: ")
    assert "no energy meter for cpu" in found.pop("Meter")
    assert "quarto.org" in found.pop("Quarto")
    assert found.pop("Cache") == str(doctor.cache_folder())
    assert all("cannot be reached" in finding for finding in found.values())
    assert "$JOULEROUTE_DATA/sst2/" in found.pop("SST-2")
    assert "$JOULEROUTE_DATA/banking77/" in found.pop("BANKING77")
    assert len(found) == 4 and all("give its folder" in finding for finding in found.values())


def test_the_doctor_names_what_works(serve, monkeypatch, tmp_path, capsys):
    serve(hub)
    monkeypatch.setattr(doctor, "choose_device", lambda: "cpu")
    monkeypatch.setattr(benchmarks, "sst2", lambda: None)
    monkeypatch.setattr(quarto, "find", lambda: ("quarto", {}))
    monkeypatch.setattr(quarto, "version", lambda command: "1.9.99")
    with World(tmp_path, "rapl"):
        found = findings(capsys)
    assert found["Meter"].startswith("RAPL reports") and found["Quarto"] == "Version 1.9.99."
    assert found["SST-2"] == "Available, and its hashes match."
    assert found["BANKING77"].startswith("Not available.")  # the server's file has another hash
    assert found["original encoder"] == "textattack/bert-base-uncased-SST-2 is available."
