"""NASA's catalogue, log-in and file servers on loopback, with SYNTHETIC granules."""

import base64
import json
import random
import re
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

TOKEN, USER, PASSWORD, SIGNATURE = "token-of-a-test", "tester", "password-of-a-test", "signed-0f3a"


@dataclass
class Granule:
    name: str
    start: datetime
    content: bytes
    light: str
    lon: float
    size: dict
    url: str


class Nasa:
    """`faults[name]` is what befalls the next requests for a file, or for "search"."""

    def __init__(self):
        self.granules, self.faults, self.requests = [], defaultdict(list), defaultdict(list)
        self.page_size, self.honours_range = 2000, True
        self.url = self.login_url = self.store_url = None

    def add(self, start, product="MOD021KM", version="061.2020200000000.hdf", **changes):
        start = datetime.fromisoformat(start) if isinstance(start, str) else start
        name = f"{product}.A{start:%Y%j.%H%M}.{version}"
        content = changes.pop("content", None) or random.Random(name).randbytes(300_000)
        size = {"Size": len(content) / 2**20, "SizeUnit": "MB"}
        fields = {"light": "Day", "lon": 0, "size": size, "url": f"{self.url}/files/{name}"}
        self.granules.append(Granule(name, start, content, **fields | changes))
        return self.granules[-1]


def _record(granule):
    details = {
        "DayNightFlag": granule.light,
        "ArchiveAndDistributionInformation": [{"Name": "Not provided", **granule.size}],
    }
    links = [
        {"Type": "GET DATA VIA DIRECT ACCESS", "URL": f"s3://synthetic/{granule.name}"},
        {"Type": "GET DATA", "URL": granule.url},
    ]
    return {
        "meta": {"concept-id": f"G{id(granule)}-TEST"},
        "umm": {"GranuleUR": f"TEST:{id(granule)}", "DataGranule": details, "RelatedUrls": links},
    }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=(), sent_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        try:
            self.wfile.write(body[:sent_bytes])
        except ConnectionError:
            self.close_connection = True

    def next_fault(self, name):
        self.server.nasa.requests[name].append(dict(self.headers))
        faults = self.server.nasa.faults[name]
        return faults.pop(0) if faults else None

    def do_POST(self):
        given = self.headers.get("Authorization")
        self.server.nasa.requests["login"].append(given)
        if given != "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode():
            return self.reply(401, b'{"error": "invalid_credentials"}')
        token = {"access_token": TOKEN, "expiration_date": "1/1/2100"}
        return self.reply(200, json.dumps(token).encode())

    def do_GET(self):
        link = urlsplit(self.path)
        folder, _, name = link.path[1:].partition("/")
        if link.path == "/search/granules.umm_json":
            return self.search(parse_qs(link.query))
        if folder == "store":
            return self.send_file(name)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401)
        signed = f"{self.server.nasa.store_url}/store/{name}?Signature={SIGNATURE}"
        return self.reply(303, headers={"Location": signed})

    def search(self, query):
        nasa = self.server.nasa
        if fault := self.next_fault("search"):
            return self.reply(fault)
        first, last = (datetime.fromisoformat(t[:-1]) for t in query["temporal[]"][0].split(","))
        west, _, east, _ = map(float, query.get("bounding_box", ["-180,0,180,0"])[0].split(","))
        hits = [
            granule
            for granule in nasa.granules
            if granule.name.startswith(query["short_name"][0] + ".")
            and first - timedelta(minutes=5) <= granule.start <= last
            and west - 10 <= granule.lon <= east + 10
        ]
        after = json.loads(self.headers.get("CMR-Search-After", "[0]"))[0]
        page = hits[after : after + min(int(query["page_size"][0]), nasa.page_size)]
        headers = {"CMR-Hits": len(hits), "Content-Type": "application/vnd.nasa.cmr.umm+json"}
        if page:
            headers["CMR-Search-After"] = json.dumps([after + len(page)])
        body = {"hits": len(hits), "took": 1, "items": list(map(_record, page))}
        return self.reply(200, json.dumps(body).encode(), headers)

    def send_file(self, name):
        nasa, fault = self.server.nasa, self.next_fault(name)
        content = next(granule.content for granule in nasa.granules if granule.name == name)
        if isinstance(fault, int):
            return self.reply(fault)
        if fault == "page":
            return self.reply(200, b"<html>Log in</html>", {"Content-Type": "text/html"})
        status, start, headers = 200, 0, {}
        if nasa.honours_range and (asked := self.headers.get("Range")):
            status, start = 206, int(re.fullmatch(r"bytes=(\d+)-", asked)[1])
            if start >= len(content):
                return self.reply(416)
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        rest = content[start:]
        return self.reply(status, rest, headers, len(rest) // 2 if fault == "cut" else None)


@contextmanager
def _serving(nasa, host):
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        server.nasa = nasa
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def earthdata_server():
    """The log-in has a host of its own, since earthaccess tells it from the others by that."""
    nasa = Nasa()
    with ExitStack() as servers:
        nasa.url, nasa.store_url, nasa.login_url = (
            servers.enter_context(_serving(nasa, host))
            for host in ("127.0.0.1", "127.0.0.1", "127.0.0.2")
        )
        yield nasa
