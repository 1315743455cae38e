"""Images and videos behind URLs. Each is fetched when it is first needed, and kept on disk from then on."""

import hashlib
import os
import queue
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib import request
from urllib.parse import quote

from mmrl.data.kinds import Kind, is_gif, kind_of
from mmrl.errors import InputError, RunError
from mmrl.modalities.image import image_size

DEADLINE = 30.0  # seconds for one image, from the name look-up to the last byte
MAX_BYTES = 64 << 20
_ALLOWANCE: dict[Kind, int] = {"image": 1, "video": 10}  # times both limits


@dataclass(frozen=True, slots=True)
class Download:
    url: str
    kind: Kind = "image"
    _failure: list[str] = field(default_factory=list, compare=False, repr=False)  # so that it costs one deadline

    def __str__(self) -> str:
        return self.url

    def read_bytes(self) -> bytes:
        path = _cache_folder() / hashlib.sha256(self.url.encode()).hexdigest()
        if not path.is_file() and not self._failure:
            outcome = _fetch_in_time(self.url, self.kind)
            if isinstance(outcome, bytes):
                _keep(outcome, path)
            else:
                self._failure.append(outcome)
        if self._failure:
            raise InputError(f"{self.url} could not be downloaded ({self._failure[0]}). Correct it or remove its row.")
        return path.read_bytes()


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmrl" / "downloads"


def _fetch_in_time(url: str, kind: Kind) -> bytes | str:
    """The file's bytes, or why there are none. A socket's timeout alone would let a server drip for ever."""
    outcomes: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()
    deadline = DEADLINE * _ALLOWANCE[kind]

    def fetch() -> None:
        try:
            outcomes.put(_checked(_fetch(url, 2 * deadline, MAX_BYTES * _ALLOWANCE[kind]), kind))
        except Exception as error:  # sockets, TLS and HTTP each have their own
            outcomes.put(str(getattr(error, "reason", error) if not hasattr(error, "code") else error))

    threading.Thread(target=fetch, daemon=True).start()
    try:
        return outcomes.get(timeout=deadline)
    except queue.Empty:
        return f"it took more than {deadline:g} seconds"


def _fetch(url: str, seconds: float, max_bytes: int) -> bytes:
    end, data = time.monotonic() + seconds, bytearray()  # after which nobody is waiting
    with _opener().open(quote(url, safe="%/:?#[]@!$&'()*+,;="), timeout=seconds) as response:
        while time.monotonic() < end and (chunk := response.read1(1 << 16)):
            data += chunk
            if len(data) + (response.length or 0) > max_bytes:
                raise ValueError(f"it is larger than {max_bytes:,} bytes")
        if response.length:
            raise ValueError("the connection closed before the end")
    return bytes(data)


def _checked(data: bytes, kind: Kind) -> bytes:
    """An error page must not be kept as the medium."""
    if kind == "video":
        if kind_of(data) != "video" and not is_gif(data):
            raise ValueError("what came is not a video")
        return data
    try:
        image_size(data)
    except InputError:
        raise ValueError("what came is not a usable image") from None
    return data


def _opener() -> request.OpenerDirector:
    """Speaks HTTP and HTTPS only, so that a redirect cannot lead to FTP or to a local file."""
    opener = request.OpenerDirector()
    for handler in (
        request.ProxyHandler,
        request.HTTPHandler,
        request.HTTPSHandler,
        request.HTTPRedirectHandler,
        request.HTTPErrorProcessor,
        request.HTTPDefaultErrorHandler,
        request.UnknownHandler,
    ):
        opener.add_handler(handler())
    opener.addheaders = [("User-Agent", "mmrl")]
    return opener


def _keep(data: bytes, path: Path) -> None:
    """Renames the whole file into place, since another process may be reading the cache."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(data)
        Path(file.name).replace(path)
    except OSError as error:
        raise RunError(f"Cannot keep downloads in {path.parent}: {error.strerror}. Set XDG_CACHE_HOME.") from None
