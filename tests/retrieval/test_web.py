"""Web examples, from local servers that follow each service's API."""

import io
import json
import socket
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from PIL import Image

import brgpu

pytest.importorskip("httpx")

from brgpu.images.load import longest_side
from brgpu.retrieval.learn.web import fetch, http
from brgpu.retrieval.learn.web.sources import Brave, Commons, Openverse, SearXNG, web_source

SOURCES = [Commons, Openverse, SearXNG, Brave]


def commons(links, query):
    first, size = int(query.get("gsroffset", 0)), min(50, int(query["gsrlimit"]))
    pages = [
        {"index": first + i, "imageinfo": [{"thumburl": link}]}
        for i, link in enumerate(links[first : first + size])
    ]
    more = (
        {"continue": {"gsroffset": first + size, "continue": "gsroffset||"}}
        if links[first + size :]
        else {}
    )
    return 200, ({"query": {"pages": pages[::-1]}} if pages else {}) | more


def openverse(links, query):
    page, size = int(query["page"]), int(query["page_size"])
    if size > 50 or page * size > 240:
        return 401, {"detail": "too deep"}
    return 200, {
        "page_count": -(-len(links) // size),
        "results": [{"thumbnail": link} for link in links[(page - 1) * size : page * size]],
    }


def searxng(links, query):
    own = links[(int(query["pageno"]) - 1) * 70 :][:70]
    return 200, {
        "results": [{"thumbnail_src" if i % 2 else "img_src": link} for i, link in enumerate(own)],
        "unresponsive_engines": [],
    }


def brave(links, query):
    own = links[: int(query["count"])]
    return 200, {
        "results": [
            {"thumbnail": {"src": link}}
            if i % 2
            else {"thumbnail": None, "properties": {"url": link}}
            for i, link in enumerate(own)
        ]
    }


APIS = {
    "/w/api.php": commons,
    "/v1/images/": openverse,
    "/search": searxng,
    "/res/v1/images/search": brave,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        query, headers = dict(parse_qsl(url.query)), {}
        server.seen.append((url.path, query, self.headers))
        if url.path in APIS:
            status, body, headers = (
                server.script.pop(0)
                if server.script
                else (*APIS[url.path](server.links, query), {})
            )
        elif url.path == "/image":
            noise = np.random.default_rng(int(query["n"])).integers(0, 255, (48, 48), np.uint8)
            Image.fromarray(noise).save(buffer := io.BytesIO(), "PNG")
            status, body = 200, buffer.getvalue()
        elif url.path == "/status":
            status, body, headers = int(query["is"]), b"", {"Retry-After": "900"}
        elif url.path == "/redirect":
            status, body, headers = 302, b"", {"Location": query["to"]}
        else:
            server.released.wait(5 * (url.path == "/slow"))
            status, body = {"/page": (200, b"<html>"), "/large": (200, bytes(99_999))}.get(
                url.path, (404, b"")
            )
        self.send_response(status)
        for pair in headers.items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_CONNECT(self):
        self.server.seen.append((self.path, {}, self.headers))
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    """Start servers. Of their addresses, 127.0.0.1 and 127.0.0.3 count as public."""
    servers = []
    monkeypatch.setattr(
        http, "is_public", lambda address: str(ip_address(address)) in ("127.0.0.1", "127.0.0.3")
    )
    for name in ("BRGPU_CONTACT", "OPENVERSE_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "*")

    def start(host="127.0.0.1"):
        servers.append(server := ThreadingHTTPServer((host, 0), Handler))
        server.socket.listen(64)
        server.handle_error = lambda *_: None
        server.base, server.seen, server.script = f"http://{host}:{server.server_port}", [], []
        server.links, server.released = (
            [f"{server.base}/image?n={n}" for n in range(400)],
            threading.Event(),
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return server

    yield start
    for server in servers:
        server.released.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def proxy(serve, monkeypatch):
    """A proxy that answers for every host itself. `looked_up` lists the local look-ups."""
    server = serve()
    server.looked_up = []
    resolve = socket.getaddrinfo

    def look_up(host, *args, **options):
        if host != "127.0.0.1":
            server.looked_up.append(host)
        if host not in ("127.0.0.1", "direct.test"):
            raise socket.gaierror
        return resolve("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setenv("no_proxy", "direct.test")
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, server.base)
    return server


def photos(source):
    return list(fetch.web_photos(source, "noise", longest_side(48)))


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@pytest.mark.parametrize(
    ("kind", "count"), list(zip(SOURCES, (300, 200, 300, 200), strict=True)), ids=str
)
def test_paging_keeps_the_services_order(serve, kind, count):
    server = serve()
    assert kind(server.base, "key").links("steam train", 300) == server.links[:count]
    assert all(headers["User-Agent"].startswith("brgpu/") for *_, headers in server.seen)


def test_openverse_without_a_token_asks_for_small_pages(serve):
    server = serve()
    assert len(Openverse(server.base).links("cat", 300)) == 240
    assert {query["page_size"] for _, query, _ in server.seen} == {"20"}


@pytest.mark.parametrize("kind", SOURCES)
def test_words_are_not_read_as_operators(serve, kind):
    server = serve()
    kind(server.base, "key").links('!! T-shirt -red OR "a" insource:b&c=d', 1)
    assert any(
        value.startswith("t-shirt red or a insource b&c=d") for value in server.seen[0][1].values()
    )


def test_no_results_offline_a_bad_key_and_a_quota_read_differently(serve):
    server = serve()
    server.links = []
    for kind in SOURCES:
        with pytest.raises(brgpu.BrgpuError, match="has no pictures for 'x'"):
            kind(server.base, "key").links("x", 300)
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    with pytest.raises(brgpu.BrgpuError, match="offline"):
        Commons(f"http://127.0.0.1:{port}").links("x", 300)
    for kind, reply, message in (
        (Brave, (422, {}, {}), "refused the key in BRAVE_API_KEY"),
        (
            Brave,
            (429, {}, {"X-RateLimit-Remaining": "1, 0", "X-RateLimit-Reset": "1, 86400"}),
            "quota.*in 86400 s",
        ),
        (Openverse, (429, b"<html>", {"Retry-After": "61"}), "quota.*in 61 s"),
        (Commons, (200, {"error": {"info": "Search is busy"}}, {}), "Search is busy"),
        (Commons, (200, b"<html>", {}), "does not describe"),
        (Commons, (500, b"", {}), "HTTP 500"),
        (SearXNG, (503, b"", {"Retry-After": "61"}), "busy.*in 61 s"),
        (SearXNG, (403, b"", {}), "search.formats"),
        (SearXNG, (429, b"", {}), "limiter"),
        (
            SearXNG,
            (200, {"results": [], "unresponsive_engines": [["bing", "timeout"]]}, {}),
            "did not answer",
        ),
    ):
        server.script = [reply]
        with pytest.raises(brgpu.BrgpuError, match=message) as caught:
            kind(server.base, "secret").links("x", 300)
        assert "secret" not in str(caught.value)


def test_it_waits_as_told_and_keeps_the_pages_before_a_failure(serve, waits, caplog):
    server = serve()
    first = (*commons(server.links, {"gsrlimit": 50}), {})
    server.script = [
        (429, b"<html>", {"Retry-After": "7"}),
        (503, b"", {}),
        first,
        (429, b"", {"Retry-After": "900"}),
    ]
    assert Commons(server.base).links("x", 300) == server.links[:50]
    assert waits == [7, 5]
    assert "try again in 900 s" in caplog.text


def test_the_first_200_are_kept_and_the_key_stays_with_the_service(serve, index, monkeypatch):
    server = serve()
    monkeypatch.setenv("OPENVERSE_TOKEN", "secret")
    monkeypatch.setattr(fetch, "KEPT", 30)
    concept = index.learn("noise", web=f"openverse:{server.base}")
    assert len(concept.positives) == 30
    assert {path for path, _, headers in server.seen if "secret" in str(headers)} == {
        "/v1/images/",
        "/image",
    }


@pytest.mark.parametrize("kind", [Openverse, Brave])
def test_only_openverses_own_thumbnails_get_a_key(serve, kind):
    server, other_port, other_host = serve(), serve(), serve("127.0.0.3")
    server.links = [
        server.links[0],
        other_port.links[1],
        other_host.links[2],
        f"{server.base}/redirect?to={other_port.links[3]}",
        f"{server.base}/redirect?to={other_host.links[4]}",
    ]
    assert len(photos(kind(server.base, "secret"))) == 5
    assert not any("secret" in str(seen[2]) for seen in other_port.seen + other_host.seen)
    sent = {"secret" in str(headers) for path, _, headers in server.seen if path not in APIS}
    assert sent == {kind is Openverse}


def test_wikimedia_gets_the_contact_with_every_request(serve, monkeypatch):
    server = serve()
    server.links = server.links[:2]
    monkeypatch.setattr(Commons, "default_base", server.base)
    monkeypatch.setenv("BRGPU_CONTACT", "two\nlines")
    with pytest.raises(brgpu.BrgpuError, match="BRGPU_CONTACT"):
        photos(Commons())
    assert not server.seen
    monkeypatch.setenv("BRGPU_CONTACT", "me@example.org")
    assert len(photos(Commons())) == 2
    agents = [headers["User-Agent"] for *_, headers in server.seen]
    assert agents == [f"brgpu/{brgpu.__version__} (me@example.org)"] * 3


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize(
    ("kind", "variable"), [(Commons, "BRGPU_CONTACT"), (Openverse, "OPENVERSE_TOKEN")]
)
def test_a_refusal_names_the_variable_that_helps(serve, kind, variable, status, caplog):
    server, refuser = serve(), serve("127.0.0.3")
    server.script = [(status, b"<html>", {"Retry-After": "900"})]
    with pytest.raises(brgpu.BrgpuError, match=variable):
        photos(kind(server.base))
    server.links = [f"{refuser.base}/status?is={status}&n={n}" for n in range(9)]
    with pytest.raises(brgpu.BrgpuError, match=f"None of the 9 .*: 9.*{variable}"):
        photos(kind(server.base))
    server.links.append(f"{server.base}/image?n=0")
    assert len(photos(kind(server.base))) == 1
    assert variable in caplog.text


def test_behind_a_proxy_no_name_is_looked_up_and_private_links_stay_refused(
    serve, proxy, caplog, tmp_path
):
    private = serve("127.0.0.2")
    refused = [private.links[0], f"http://localhost:{proxy.server_port}/", tmp_path.as_uri()]
    proxy.links = [
        "http://pictures.test/image?n=0",
        "http://pictures.test/redirect?to=http://more.test/image?n=1",
        "https://secure.test/image?n=2",
        *refused,
        *(f"http://pictures.test/redirect?to={link}" for link in refused),
    ]
    assert len(photos(SearXNG("http://search.test"))) == 2
    assert proxy.looked_up == []
    hosts = {headers["Host"] for *_, headers in proxy.seen}
    assert hosts == {"search.test", "pictures.test", "more.test", "secure.test:443"}
    assert not private.seen
    for part in ("private address: 4", "not a web address: 2", "refused by the proxy: 1"):
        assert part in caplog.text
    with pytest.raises(brgpu.BrgpuError, match="proxy refused"):
        photos(SearXNG("https://search.test"))


def test_a_host_in_no_proxy_is_looked_up_once_and_asked_directly(serve, proxy):
    direct = serve()
    proxy.links = [f"http://direct.test:{direct.server_port}/image?n=0"]
    assert len(photos(SearXNG("http://search.test"))) == 1
    assert proxy.looked_up == ["direct.test"]
    assert [headers["Host"] for *_, headers in direct.seen] == [f"direct.test:{direct.server_port}"]


def test_which_hosts_look_public():
    private = "localhost localhost. a.localhost nas nas.local a.internal 127.1 2130706433 0x7f.0x1"
    private += " 0177.0.0.1 127.0.0.1. 10.0.0.1 ::1 %6cocalhost.%6cocal"
    public = ["example.org", "example.org.", "1.example.xn--p1ai", "1.1.1.1"]
    assert [host for host in private.split() + public if http.looks_public(host)] == public


def test_bad_links_are_counted_and_the_rest_is_learned_from(
    serve, index, monkeypatch, caplog, tmp_path
):
    server, private, slow = serve(), serve("127.0.0.2"), serve("127.0.0.3")
    monkeypatch.setattr(fetch, "PATIENCE", 1)
    monkeypatch.setattr(http, "MAX_BYTES", 50_000)
    monkeypatch.setenv("BRGPU_CACHE", str(tmp_path))
    local, base = Path(index.search(index.vectors(0)[0])[0]).as_uri(), server.base
    server.links = [
        *server.links[:3],
        f"{base}/redirect?to=/image?n=3",
        f"{base}/image?n=0&again",
        f"{base}/gone",
        f"{base}/page",
        f"{base}/large",
        local,
        f"{base}/redirect?to={local}",
        private.links[0],
        f"{base}/redirect?to={private.links[0]}",
        *(f"{slow.base}/slow?{i}" for i in range(20)),
    ]
    assert len(index.learn("noise", web=Commons(base)).positives) == 4
    for part in (
        "from 4 pictures",
        "duplicate: 1",
        "dead link: 1",
        "not an image: 1",
        "MB: 1",
        "not a web address: 2",
        "private address: 2",
        "slow host: 20",
    ):
        assert part in caplog.text
    assert not private.seen
    assert len(slow.seen) <= 4
    assert not list(tmp_path.iterdir())
    server.links = [f"{base}/gone"]
    with pytest.raises(brgpu.BrgpuError, match="None of the 1 pictures"):
        index.learn("noise", web=Commons(base))


def test_which_addresses_are_public():
    private = [
        "127.0.0.1",
        "10.1.2.3",
        "192.168.0.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "::1",
        "::ffff:10.0.0.1",
        "fd00::1",
        "224.0.0.1",
    ]
    assert [address for address in [*private, "1.1.1.1"] if http.is_public(address)] == ["1.1.1.1"]


def test_sources_by_name(monkeypatch):
    monkeypatch.delenv("BRAVE_API_KEY", raising=False)
    assert isinstance(web_source(True), Commons)
    for name, message in (("bing", "Unknown web source"), ("searxng", "needs an address")):
        with pytest.raises(brgpu.BrgpuError, match=message):
            web_source(name)
    with pytest.raises(brgpu.BrgpuError, match="needs a key"):
        web_source("brave").links("x", 1)


def test_the_page_keeps_examples_as_they_arrive_and_a_strike_holds(serve, index, tmp_path):
    from brgpu.app.page import classes, session, tasks
    from brgpu.app.page.jobs import Order

    server, own = serve(), session.Session(index, tmp_path)
    server.links = server.links[:5]
    with own.notes.transaction(write=True) as db:
        concept = classes.create_class(db, None, "noise", "noise")
    project = own.work_of(concept).project.id
    places = {"index": str(index.path), "notes": str(tmp_path), "device": "cpu"}
    source = f"searxng:{server.base}"
    order = Order(kind="web", project=project, concept=concept, source=source, **places)
    tasks.fetch(own, order)
    first = own.notes.project(project).classes[concept].examples[0]
    with own.notes.transaction(write=True) as db:
        classes.change_example(db, concept, replace(first, struck=True))
    tasks.fetch(own, order)
    assert len(own.learner.concept(own.work(project), concept, None).positives) == 4
