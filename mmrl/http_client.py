"""The HTTP client of downloads, judges and the vLLM sampler: `httpx`, with limits on time and size."""

import logging
import math
import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit

from mmrl.log import redact_record
from mmrl.loopback import is_loopback

_MAX_REDIRECTS = 10
_CHUNK_BYTES = 1 << 20  # httpcore copies the rest of a body after every write, so a large one is sent in pieces
_HEADERS = {"User-Agent": "mmrl", "Accept-Encoding": "identity"}  # a compressed reply could outgrow its limit

logging.getLogger("httpx").addFilter(redact_record)  # it logs every URL


class ReplyTooLarge(ValueError):
    """The reply's body passed `max_bytes`."""


class BadAddress(ConnectionError):
    """The URL is malformed, or its redirects lead nowhere, so that asking again cannot help."""


@dataclass(frozen=True)
class Reply:
    """An HTTP response, read whole."""

    status: int
    headers: Mapping[str, str]
    body: bytes


def request(
    url: str,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    *,
    timeout: float,
    connect_timeout: float | None = None,
    max_bytes: float = math.inf,
    socket_options: Sequence[tuple[int, int, int]] | None = None,
) -> Reply:
    """A GET, which follows redirects, or with a `body` a POST, which goes to the given address and no other.

    Raises `TimeoutError` if the server is silent for `timeout` seconds or its body takes as long, and otherwise
    `ConnectionError`. The environment's proxy is used except for this machine, and with `socket_options`.
    """
    import httpx

    direct = socket_options or is_loopback(urlsplit(url).hostname or "")
    transport = httpx.HTTPTransport(_certificates(), socket_options=socket_options) if direct else None
    timeouts = httpx.Timeout(timeout, connect=connect_timeout or timeout)
    try:
        with httpx.Client(headers=_HEADERS, verify=_certificates(), transport=transport, timeout=timeouts) as client:
            asked = client.build_request("GET", url, headers=headers)
            if body is not None:
                pieces = (body[at : at + _CHUNK_BYTES] for at in range(0, len(body), _CHUNK_BYTES))
                headers = {**(headers or {}), "Content-Length": str(len(body))}
                asked = client.build_request("POST", url, content=pieces, headers=headers)
            for _ in range(_MAX_REDIRECTS):  # httpx's own loop would read each redirect's body, however large
                with closing(client.send(asked, stream=True)) as response:
                    if body is None and response.next_request:
                        asked = response.next_request
                        continue
                    until, data = time.monotonic() + timeout, bytearray()
                    for chunk in response.iter_raw():
                        data += chunk
                        if len(data) > max_bytes:
                            raise ReplyTooLarge(f"it is larger than {max_bytes:,} bytes")
                        if time.monotonic() > until:
                            raise TimeoutError
                    return Reply(response.status_code, response.headers, bytes(data))
    except httpx.TimeoutException:
        raise TimeoutError from None
    except (httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
        raise BadAddress(str(error).rstrip(".")) from None
    except httpx.HTTPError as error:
        raise ConnectionError(str(error).rstrip(".")) from None
    raise BadAddress("too many redirects")


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()
