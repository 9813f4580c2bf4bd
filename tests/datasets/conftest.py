import functools
import http.server
import threading

import numpy as np
import pytest

from pyg_sets.datasets import ModelNet, ShapeNetPart, download


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    """An empty cache and working folder, and no real address to download from."""
    monkeypatch.setenv("PYG_SETS_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    for name in download.URLS:
        monkeypatch.setitem(download.URLS, name, "no-download")
    monkeypatch.setattr(ModelNet, "urls", dict.fromkeys(ModelNet.urls, "no-download"))
    monkeypatch.setattr(ShapeNetPart, "url", "no-download")


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes or an array under ``tmp_path``."""

    def write(name, contents):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, np.ndarray):
            np.save(path, contents) if path.suffix == ".npy" else np.savetxt(path, contents)
        else:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write


@pytest.fixture
def clouds(tmp_path, write):
    """Writes a folder of random clouds, ``count`` for each class and split."""

    def clouds(name="data", classes="ab", splits=("",), count=5, columns=3, seed=0):
        random = np.random.default_rng(seed)
        for label in classes:
            for split in splits:
                for i in range(count):
                    points = random.normal(size=(10 + i, columns))
                    write(f"{name}/{label}/{split}/{split}{i}.npy", points)
        return tmp_path / name

    return clouds


@pytest.fixture
def box():
    """The text of an OFF box with the given sides."""

    def box(x=1, y=1, z=1):
        corners = [f"{i * x} {j * y} {k * z}" for i in (0, 1) for j in (0, 1) for k in (0, 1)]
        quads = ["0 1 3 2", "4 6 7 5", "0 4 5 1", "2 3 7 6", "0 2 6 4", "1 5 7 3"]
        return "\n".join(["OFF", "8 6 0", *corners, *(f"4 {quad}" for quad in quads), ""])

    return box


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves ``tmp_path/site`` on the loopback interface, and records what was asked for."""
    monkeypatch.setenv("no_proxy", "*")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path != "/short.zip":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(b"PK")

        def log_message(self, *args):
            pass

    (tmp_path / "site").mkdir()
    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        site.url, site.asked = f"http://127.0.0.1:{site.server_port}", asked
        yield site
        site.shutdown()
