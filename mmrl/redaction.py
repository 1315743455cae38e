"""Masks the secrets of URLs, which are their logins and query values, in what is printed or stored."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TextIO, cast
from urllib.parse import unquote

MASK = "***"

# A URL ends at a space, a double quote or an angle bracket, also where JSON or `repr` has escaped it.
_WORD = re.compile(r"""(?:[^\s"<>\\]|\\[^nrt"\s])++""")
_CLOSING = ".,;:!?)]}'`"  # belongs to the sentence around a URL
_SCHEME = re.compile(r"[A-Za-z\d]:/")  # with one slash too, as in a URL that was taken for a path
_LOGIN = re.compile(
    r"(?:(?<=://)|(?<=http:/)|(?<=https:/))"
    r"(?:[^/?#]+(?=@)"
    r"|[^/?#:@\[]*+:(?!\d*+(?:[/?#,;|')]|$))[^@]{1,256}+(?=@)"  # a password whose / ? or # is not escaped
    r"|[^/?#:@\[]*+:[^/?#@',;|)]{8,}+$)"  # one that was cut short, with the host
)
_PARAMETER = re.compile(
    r"(?P<lead>[?&#])"
    r"(?:(?P<name>[\w.%;\[\]-]*+)=(?=[^=&#]))?"  # what only ends in = may be a key in base64
    r"(?P<value>(?(name)[^&#]|[^?&#])*+)"
)
_CREDENTIAL = re.compile(
    r".*(token|secret|passw(or)?d|signature|credentials?|key|key.?id|accessid|session.?id|hmac|jwt|auth(orization)?)"
    r"|sig|sign|pass|pwd"
)
_SHORTEST_KNOWN = 6  # a shorter secret could be any word or number in a message

_known: set[str] = set()


def redact(text: str) -> str:
    """Mask the logins and query values of URLs, and in a sentence also each secret that `remember_secrets` saw."""
    text = redact_urls(text)
    for secret in sorted(_known, key=len, reverse=True) if " " in text else ():
        if secret in text:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return text


def redact_urls(text: str, only_credentials: bool = False) -> str:
    """Mask the logins and query values of URLs. `only_credentials` keeps values such as `page=2`, for a prompt."""
    return map_urls(partial(_masked, only_credentials=only_credentials), text)


def redact_values(value: Any) -> Any:
    """`redact` for each text in a JSON value."""
    return map_texts(redact, value)


def is_redacted(text: str) -> bool:
    """Whether a URL in the text has lost a secret, and so no longer works."""
    return MASK in text and any(
        f":/{MASK}" in word.replace("://", ":/") or any(found["value"] == MASK for found in _secret_parameters(word))
        for word in _urls(text)
    )


def is_credential(name: str) -> bool:
    """Whether a query parameter of this name grants access, where others say what is asked for."""
    return bool(_CREDENTIAL.fullmatch(name.lower().removeprefix("amp;").strip("_")))


def public_name(name: str) -> str:
    """A row's id or source with no secret in it. Names that differ in other query values stay distinct."""
    if (masked := redact_urls(name)) == name:
        return name
    return f"{masked}#{hashlib.sha256(redact_urls(name, only_credentials=True).encode()).hexdigest()[:12]}"


def remember_secrets(text: str) -> str:
    """Note the passwords and keys of its URLs, since a server or a library may quote one alone. Returns `text`."""
    for url in _urls(text):
        found = [login.split(":", 1)[-1] for login in _LOGIN.findall(url)]
        found += [parameter["value"] for parameter in _secret_parameters(url, only_credentials=True)]
        _known.update(form for own in found for form in (own, unquote(own)) if len(form) >= _SHORTEST_KNOWN)
    return text


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to each string in a JSON value, keys included."""
    if isinstance(value, Mapping):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def map_urls(change: Callable[[str], str], text: str) -> str:
    """Applies `change` to each word of the text that may be a URL."""
    if ":/" not in text and "=" not in text:
        return text
    if _WORD.fullmatch(text) and text[0].isalnum():  # a URL alone, whose last character is its own
        return change(text)

    def changed(word: re.Match[str]) -> str:
        is_quoted = text[word.start() - 1 : word.start()] == '"' == text[word.end() : word.end() + 1]
        bare = word[0] if is_quoted else word[0].rstrip(_CLOSING)
        return change(bare) + word[0][len(bare) :] if ":/" in bare or "=" in bare else word[0]

    return _WORD.sub(changed, text)


def redacting(stream: TextIO) -> TextIO:
    """The stream, with URLs redacted in all that is written to it."""
    return cast(TextIO, _RedactingStream(stream))


@contextmanager
def redacting_errors() -> Iterator[None]:
    """Redact an exception that leaves the block, and those that caused it, which its traceback shows too."""
    try:
        yield
    except Exception as error:
        _redact_chain(error, set())
        raise


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_urls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _redact_chain(error: BaseException, seen: set[int]) -> None:
    seen.add(id(error))
    for linked in (error.__cause__, error.__context__, *error.args, *getattr(error, "exceptions", ())):
        if isinstance(linked, BaseException) and id(linked) not in seen:
            _redact_chain(linked, seen)
    error.args = tuple(redact(own) if isinstance(own, str) else own for own in error.args)
    for name in (*vars(error), *(("filename", "strerror") if isinstance(error, OSError) else ())):
        if isinstance(value := getattr(error, name), str) or name == "__notes__":
            setattr(error, name, redact_values(value))


def _urls(text: str) -> list[str]:
    found: list[str] = []

    def note(url: str) -> str:
        found.append(url)
        return url

    map_urls(note, text)
    return found


def _masked(url: str, only_credentials: bool) -> str:
    url, pieces, end = _LOGIN.sub(MASK, url), [], 0
    for found in _secret_parameters(url, only_credentials):
        pieces += [url[end : found.start("value")], MASK]
        end = found.end()
    return "".join(pieces) + url[end:]


def _secret_parameters(url: str, only_credentials: bool = False) -> Iterator[re.Match[str]]:
    """The query parameters to mask. Errors often quote a URL without its scheme, as in `/a.png?token=1`."""
    head = re.split("[?#]", url, maxsplit=1)[0]
    has_scheme, has_path = bool(_SCHEME.search(head)), "/" in head or bool(re.search(r"\.[A-Za-z]|:\d+$", head))
    for found in _PARAMETER.finditer(url):
        is_query = found.start() >= len(head) and not only_credentials
        if found["name"] is not None:
            is_secret = is_credential(found["name"]) or (is_query and has_path)
        else:
            is_secret = is_query and has_scheme and found["lead"] != "#"
        if is_secret and found["value"]:
            yield found
