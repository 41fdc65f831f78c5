"""Lists of sources, and images at URLs. The server is the test's own, on loopback."""

import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from anchordet import UserError
from anchordet.inference.video.frames import VideoWriter
from tests.helpers import draw_scene, write_image
from tests.mock_detector import create_detector, read_entries, run_predict


@pytest.fixture
def host(monkeypatch):
    jpeg = write_image("served.jpg", (80, 60)).read_bytes()
    with VideoWriter(Path("served.mkv")) as writer:
        for index in range(3):
            writer.write_frame(draw_scene(index), index / 10)
    responses = {
        "/a.jpg": ("image/jpeg", jpeg),
        "/%E7%8C%AB%201.jpg": ("image/jpeg", jpeg),
        "/private/a.jpg": ("image/jpeg", jpeg),
        "/snapshot": ("application/octet-stream", jpeg),
        "/page.jpg": ("text/html", b"<html>"),
        "/live": ("video/x-matroska", Path("served.mkv").read_bytes()),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            is_unauthorised = (
                "private" in path and self.headers["Authorization"] != f"Basic {b64encode(b'me:secret').decode()}"
            )
            content_type, body = responses.get(path, ("text/plain", b""))
            self.send_response(401 if is_unauthorised else 200 if body else 404)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_source_takes_a_list_in_its_order():
    paths = [write_image(name) for name in ("b.jpg", "a.jpg", "in/c.jpg", "it's [1], ok.jpg")]
    entries = run_predict(create_detector(), "source=[b.jpg, a.jpg,in,*a.jpg]")
    assert [entry["image"] for entry in entries] == ["b.jpg", "a.jpg", "in/c.jpg"]
    assert [entry["image"] for entry in run_predict(create_detector(), source=paths)] == list(map(str, paths))
    with pytest.raises(UserError, match=r"missing\.jpg"):
        run_predict(create_detector(), "source=[a.jpg,missing.jpg]")


@pytest.mark.parametrize("path", ["a.jpg?token=secret", "snapshot", "猫 1.jpg", "private/a.jpg"])
def test_an_image_url_is_a_still_image(host, path):
    detector, url = create_detector(), f"http://me:secret@{host}/{path}"
    for (result,) in (detector.predict(url), detector.stream(url)):
        assert (result.plot().size, result.frame, len(result)) == ((80, 60), None, 1)


def test_the_command_mixes_files_image_urls_and_streams(host):
    urls = [f"http://{host}/{path}" for path in ("a.jpg?token=secret", "snapshot", "live")]
    entries = run_predict(create_detector(), source=[write_image("a.jpg"), *urls])
    expected = [("a.jpg", None), (f"http://{host}/a.jpg", None), (urls[1], None), *((urls[2], n) for n in range(3))]
    assert [(entry["image"], entry.get("frame")) for entry in entries] == expected
    assert {path.name for path in Path("out/drawn").iterdir()} == {"a.jpg", "a-2.jpg", "snapshot.jpg", "stream.mp4"}


@pytest.mark.parametrize(("path", "cause"), [("none.jpg", "404"), ("page.jpg", "not a JPEG"), ("private/a.jpg", "401")])
def test_a_failed_url_is_named_without_its_secrets(host, path, cause, capsys):
    url = f"http://{host}/{path}?token=secret"
    with pytest.raises(UserError, match=f"{path}: .*{cause}"):
        create_detector().predict(url)
    with pytest.raises(UserError, match="could not be read"):
        run_predict(create_detector(), source=[url, f"http://{host}/a.jpg"])
    assert len(read_entries()) == 1
    assert "secret" not in capsys.readouterr().err
