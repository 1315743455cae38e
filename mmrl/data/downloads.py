"""Media behind URLs. Each is fetched when it is first needed, and kept on disk from then on."""

import hashlib
import re
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

import tenacity

from mmrl.caches import cache_file
from mmrl.deadlines import in_background
from mmrl.errors import InputError, RunError
from mmrl.http_client import Reply, request
from mmrl.modalities import row_modalities
from mmrl.modalities.files import kind_of
from mmrl.redaction import is_credential, is_redacted, redact_urls
from mmrl.retries import is_busy, may_pass, retry_policy

DEADLINE = 30.0  # seconds for one image, from the first name look-up to the last byte of the last try
MAX_BYTES = 64 << 20
MAX_TRIES = 6
FIRST_PAUSE = 0.25  # seconds
_hosts_down: set[str] = set()  # each gets one try a file until it answers, or every row would wait out the retries
_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
# What S3, Google Cloud, CloudFront and Azure put beside a signature: who made it, for what, and until when.
_TERMS = re.compile(
    r"(x-(amz|goog|oss)-.*|expires?|expiry|exp|policy|key-pair-id|s[tepvrsi]|spr|srt|sip|sk(oid|tid|[tesv]))=", re.I
)


class _Unavailable(Exception):
    """A download failed for a reason that may pass."""


@dataclass(frozen=True, slots=True)
class Download:
    """A media file behind a URL, which `read_bytes` fetches or takes from the cache."""

    url: str
    kind: str = "image"  # the modality that it is expected to be
    _failure: list[str] = field(default_factory=list, compare=False, repr=False)  # one that would only recur

    def __str__(self) -> str:
        return redact_urls(self.url)

    @property
    def unsigned(self) -> str:
        """The URL without its login and credentials, which names the same file after it is signed anew."""
        address, _, query = _LOGIN.sub("", self.url).partition("?")
        parameters = query.split("&")
        if not any(map(_grants_access, parameters)):
            return _LOGIN.sub("", self.url)
        if kept := [own for own in parameters if not (_grants_access(own) or _TERMS.match(own))]:
            return f"{address}?{'&'.join(kept)}"
        # In `/download?token=1` the token is all that tells one file from another.
        names_a_file = kind_of(address) or re.search(r"\d[^/]*$", "".join(address.split("/", 3)[3:]))
        return address if names_a_file else f"{address}#{hashlib.sha256(query.encode()).hexdigest()}"

    def read_bytes(self) -> bytes:
        if is_redacted(self.url):
            raise InputError(f"{self.url} was stored without its secret. Give the whole URL in its row.")
        path = cache_file("downloads", self.url)
        if not path.is_file() and not self._failure:
            try:
                data = _fetch(self.url, self.kind)
            except _Unavailable as error:
                raise InputError(f"{self} could not be downloaded ({error}). Try again, or remove its row.") from None
            except (OSError, ValueError, ImportError) as error:  # httpx imports a package for SOCKS proxies
                self._failure.append(str(error))
            else:
                _keep(data, path)
        if self._failure:
            raise InputError(f"{self} could not be downloaded ({self._failure[0]}). Correct it or remove its row.")
        return path.read_bytes()


def _grants_access(parameter: str) -> bool:
    name, _, value = parameter.partition("=")
    return is_credential(name) and not kind_of(unquote(value))  # `key=photos/1.png` names the file


def _fetch(url: str, kind: str) -> bytes:
    """The file's bytes, and never an error page. A failure that will last raises `OSError` or `ValueError`."""
    modality = row_modalities()[kind]
    reply = _get(url, DEADLINE * modality.download_allowance, MAX_BYTES * modality.download_allowance)
    if is_busy(reply):
        raise _Unavailable(f"HTTP status {reply.status}")
    if not 200 <= reply.status < 300:
        raise ValueError(f"HTTP status {reply.status}")
    if not modality.accepts_download(reply.body, kind_of(reply.body)):
        raise ValueError(f"what came is not {modality.noun}")
    return reply.body


def _get(url: str, seconds: float, max_bytes: float) -> Reply:
    """The server's last reply, of as many tries as fit in `seconds`."""
    until, host = time.monotonic() + seconds, urlsplit(url).netloc

    def attempt() -> Reply:
        left = max(until - time.monotonic(), 0.001)
        reply = in_background(lambda: request(url, timeout=left, connect_timeout=seconds / 3, max_bytes=max_bytes))
        return reply.result(left)

    stop = tenacity.stop_after_attempt(1 if host in _hosts_down else MAX_TRIES) | tenacity.stop_before_delay(seconds)
    try:
        reply = tenacity.Retrying(**retry_policy(FIRST_PAUSE), stop=stop)(attempt)
    except OSError as error:
        if not may_pass(error):
            raise
        _hosts_down.add(host)
        is_late = isinstance(error, TimeoutError)
        raise _Unavailable(f"it did not arrive within {seconds:g} seconds" if is_late else str(error)) from None
    _hosts_down.discard(host)
    return reply


def _keep(data: bytes, path: Path) -> None:
    """Renames the whole file into place, since another process may be reading the cache."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(data)
        Path(file.name).replace(path)
    except OSError as error:
        raise RunError(f"Cannot keep downloads in {path.parent}: {error.strerror}. Set XDG_CACHE_HOME.") from None
