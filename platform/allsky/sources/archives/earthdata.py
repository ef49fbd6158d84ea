"""Logging in to NASA Earthdata, and reading its files over HTTP.

`earthaccess.login` and `earthaccess.download` are not used. They build a `Store`, which asks the
cloud metadata address where it runs, and which neither resumes a file nor checks its size.
"""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import requests
from earthaccess import PROD, Auth
from earthaccess.exceptions import LoginAttemptFailure, LoginStrategyUnavailable

from allsky.errors import UserError
from allsky.sources.archives.remote import Body, Failure, PassingFailure, RemoteFile, asking

TIMEOUT_S = (15, 120)
"""To connect, and between two packets."""

_CHUNK_BYTES = 1 << 16
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def search_url() -> str:
    return (os.environ.get("ALLSKY_CMR_URL") or PROD.cmr_base_url).rstrip("/") + "/"


def _login_url() -> str:
    return (os.environ.get("ALLSKY_EARTHDATA_URL") or f"https://{PROD.edl_hostname}").rstrip("/")


def _login_error(cause: str) -> UserError:
    return UserError(
        f"{cause}. Set EARTHDATA_TOKEN to a current token, or set EARTHDATA_USERNAME and "
        f"EARTHDATA_PASSWORD, or add {urlsplit(_login_url()).hostname} to ~/.netrc. Accounts and "
        f"tokens are free at {_login_url()}. --dry-run needs no log-in."
    )


@contextmanager
def as_failures() -> Iterator[None]:
    try:
        yield
    except requests.RequestException as error:
        raise PassingFailure(error) from None


def require_success(response: requests.Response) -> None:
    if not response.ok:
        kind = PassingFailure if response.status_code in _PASSING_STATUSES else Failure
        raise kind(f"HTTP {response.status_code} {response.reason}")


class Earthdata:
    """Logs in when the first file is opened, so a download that is complete needs no log-in."""

    def __init__(self) -> None:
        self._auth: Auth | UserError | None = None
        self._lock, self._of_thread = threading.Lock(), threading.local()

    @contextmanager
    def open(self, file: RemoteFile, start_byte: int) -> Iterator[Body]:
        if not _may_see_the_token(file.url):
            raise Failure(f"{file.url} is not NASA's over HTTPS, so it is not given the log-in")
        response = self._get(file.url, start_byte)
        if response.status_code == requests.codes.range_not_satisfiable:
            response.close()
            response = self._get(file.url, 0)
        with response:
            if response.status_code == requests.codes.unauthorized:
                raise _login_error(f"NASA refused the Earthdata log-in for {file.path} (HTTP 401)")
            if response.status_code == requests.codes.forbidden:
                raise Failure(f"HTTP 403; the account may have terms to accept at {_login_url()}")
            require_success(response)
            if "html" in response.headers.get("Content-Type", ""):
                raise _login_error(
                    f"NASA sent a web page in place of {file.path}, as it does when the Earthdata "
                    "log-in has expired or the account has terms to accept"
                )
            yield Body(*_extent(response, file, start_byte), _chunks(response))

    def _get(self, url: str, start_byte: int) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        if start_byte:
            headers["Range"] = f"bytes={start_byte}-"
        with as_failures():
            return self._session().get(url, headers=headers, stream=True, timeout=TIMEOUT_S)

    def _session(self) -> requests.Session:
        with self._lock:
            if self._auth is None:
                try:
                    self._auth = _log_in()
                except UserError as error:  # kept, since wrong passwords lock an account
                    self._auth = error
        if isinstance(self._auth, UserError):
            raise self._auth
        if not hasattr(self._of_thread, "session"):
            self._of_thread.session = self._auth.get_session()
            # Or requests would put a `default` entry of ~/.netrc in the token's place.
            self._of_thread.session.auth = lambda request: request
        return self._of_thread.session


def _log_in() -> Auth:
    # requests quotes a malformed header in its error.
    if not re.fullmatch(r"[!-~]+", os.environ.get("EARTHDATA_TOKEN", "unset")):
        raise _login_error("EARTHDATA_TOKEN is empty, or has a space or a line break in it")
    # earthaccess logs the server's whole answer to a refused log-in.
    logging.getLogger("earthaccess.auth").setLevel(logging.CRITICAL)
    auth = Auth()
    auth.system = replace(PROD, edl_hostname=urlsplit(_login_url()).hostname)  # type: ignore[arg-type]
    auth.EDL_FIND_OR_CREATE_TOKEN_URL = f"{_login_url()}/api/users/find_or_create_token"
    for strategy, place in (("environment", "the environment"), ("netrc", "the .netrc file")):
        try:
            return asking("The Earthdata log-in", as_failures()(lambda s=strategy: auth.login(s)))
        except LoginStrategyUnavailable:
            continue
        except LoginAttemptFailure:
            raise _login_error(
                f"Earthdata did not accept the user name and password in {place}, or is down"
            ) from None
    raise _login_error("MODIS files need a NASA Earthdata log-in, and none was found")


def _may_see_the_token(url: str) -> bool:
    link = urlsplit(url)
    is_nasa = link.scheme == "https" and re.fullmatch(r"[\w.-]+\.nasa\.gov", link.netloc)
    return bool(is_nasa) or link[:2] == urlsplit(search_url())[:2]


def _extent(response: requests.Response, file: RemoteFile, asked_byte: int) -> tuple[int, int]:
    """The first byte that a response holds, and the size of the whole file."""
    if response.status_code != requests.codes.partial_content:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else file.size_bytes
    sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if not sent or int(sent[1]) > asked_byte:
        raise Failure("the server sent another range of bytes than was asked for")
    return int(sent[1]), int(sent[2])


def _chunks(response: requests.Response) -> Iterator[bytes]:
    with as_failures():
        yield from response.iter_content(_CHUNK_BYTES)
