"""Asks a model behind an OpenAI-compatible endpoint for a verdict. Every remote judge goes through here."""

import asyncio
import json
import math
import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

import tenacity

from mmrl.deadlines import in_background
from mmrl.errors import RunError
from mmrl.http_client import Reply, ReplyTooLarge, request
from mmrl.retries import RATE_LIMITED, asked_pause, is_busy, latest_reply, retry_policy

KEY_VARIABLE = "MMRL_JUDGE_API_KEY"
MAX_REPLY_BYTES = 2**20
_FIRST_PAUSE = 1.0  # seconds
_RATE_LIMIT_PATIENCE = 4  # a rate limit gets so many times the retries
_QUOTATION = re.compile(r'"[^"\n]*"?|\u201c[^\u201d\n]*\u201d?|^ *>.*', re.M)
_STATEMENT = r"(?:^|[.!?] +)(?:(?:so|my|final|the),? )*verdict: ?"  # a sentence of its own
# As in <|im_end|>, <start_of_turn> and [INST]. The tags of answers and shapes stay readable.
_CONTROL = re.compile(r"<(?!/?(?:answer|box|point)>)(?=[|\uff5c/a-zA-Z])|\[(?=/?[A-Z_]{3,}\])|[\x85\u2028\u2029]")


class JudgeError(RunError):
    """The judge gave no verdict, which says nothing about the answer."""


@dataclass
class _Server:
    """What all requests to one model have learned about it."""

    takes_temperature: bool = True
    resume_at: float = 0.0  # on the monotonic clock: no request is sent before


@cache
def _server(endpoint: str, model: str | None) -> _Server:
    return _Server()


class ChatClient:
    """One model at one endpoint. `timeout` is for each request, in seconds. Wrong settings raise `ValueError`."""

    def __init__(
        self,
        url: str | None,
        model: str | None,
        api_key_env: str,
        temperature: float | None,
        timeout: float,
        retries: int,
    ) -> None:
        self._endpoint, self._key = _endpoint(url), _key(api_key_env)
        if not 0 < timeout < math.inf or not isinstance(retries, int) or retries < 0:
            raise ValueError(f"timeout is {timeout} and retries is {retries}. Give seconds above 0 and a count from 0.")
        self._model, self._temperature, self._timeout, self._retries = model, temperature, timeout, retries
        self._server = _server(self._endpoint, model)

    async def verdict(self, instructions: str, case: str | list[Any], verdicts: Sequence[str]) -> str:
        """One of the `verdicts`. The `case` is the user's message, as text or as content parts."""
        lines = " or ".join(f"VERDICT: {verdict.upper()}" for verdict in verdicts)
        system = f"{instructions}\n\nEnd your reply with a line of its own that reads either {lines}."
        messages = [{"role": "system", "content": system}, {"role": "user", "content": case}]
        try:
            content = self._content(await self._retrying()(self._complete, messages))
            shown = case if isinstance(case, str) else " ".join(part.get("text", "") for part in case)
            if verdict := read_verdict(content, verdicts, shown):
                return verdict
            problem = f"did not end with one clear verdict: {self._quoted(content)}. Try another `model` or `rubric`."
        except TimeoutError:
            problem = f"did not reply within {self._timeout:g} s. Raise its `timeout`, or send fewer requests at once."
        except ConnectionError as error:
            problem = f"cannot be reached: {self._quoted(error)}. Check its `url`, and that the server is running."
        except ReplyTooLarge:
            problem = f"sent more than {MAX_REPLY_BYTES} bytes. Check its `url`."
        except JudgeError as error:
            problem = str(error)
        raise JudgeError(f"The judge at {self._endpoint.partition('?')[0]} {problem}")

    async def _complete(self, messages: list[dict[str, Any]]) -> Reply:
        while (pause := self._server.resume_at - time.monotonic()) > 0:
            await asyncio.sleep(pause + random.uniform(0, _FIRST_PAUSE / 4))
        temperature = self._temperature if self._server.takes_temperature else None
        settings = {
            name: own for name, own in [("model", self._model), ("temperature", temperature)] if own is not None
        }
        body, key = json.dumps({**settings, "messages": messages}).encode(), self._key
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        send = partial(request, self._endpoint, body, headers, timeout=self._timeout, max_bytes=MAX_REPLY_BYTES)
        reply = await asyncio.wait_for(asyncio.wrap_future(in_background(send)), self._timeout)
        if temperature is not None and reply.status == 400 and _error(reply).get("param") == "temperature":
            self._server.takes_temperature = False  # reasoning models allow only their default
            return await self._complete(messages)
        return reply

    def _retrying(self) -> tenacity.AsyncRetrying:
        """Repeats a request that got no reply or whose server is busy, and then gives its last outcome."""

        def is_exhausted(state: tenacity.RetryCallState) -> bool:
            is_limited = (reply := latest_reply(state)) and reply.status == RATE_LIMITED
            return state.attempt_number > self._retries * (_RATE_LIMIT_PATIENCE if is_limited else 1)

        def hold_back_the_others(state: tenacity.RetryCallState) -> None:
            if (reply := latest_reply(state)) and (reply.status == RATE_LIMITED or asked_pause(reply.headers)):
                self._server.resume_at = max(self._server.resume_at, time.monotonic() + state.upcoming_sleep)

        return tenacity.AsyncRetrying(
            **retry_policy(_FIRST_PAUSE, _is_busy), stop=is_exhausted, before_sleep=hold_back_the_others
        )

    def _content(self, reply: Reply) -> str:
        text = reply.body.decode(errors="replace")
        if 300 <= reply.status < 400:
            raise JudgeError(
                f"redirects (HTTP {reply.status}), which is not followed. Give the final address as `url`."
            )
        if reply.status != 200:
            remedy = "the key in the variable that `api_key_env` names" if reply.status in (401, 403) else "the server"
            advice = "Check your quota, or raise `retries`" if reply.status == RATE_LIMITED else None
            advice = advice or f"Check `url`, `model` and {remedy}"
            raise JudgeError(f"answered HTTP {reply.status}: {self._quoted(text)}. {advice}.")
        try:
            choice = json.loads(text)["choices"][0]
            content, refusal, reason = *map(choice["message"].get, ("content", "refusal")), choice.get("finish_reason")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise JudgeError(f"sent no chat completion: {self._quoted(text)}. Check its `url`.") from None
        if isinstance(content, str) and content and reason != "length":
            return content
        if refusal:
            raise JudgeError(f"refused to grade: {self._quoted(refusal)}. Try another `model` or `rubric`.")
        remedy = "Raise the server's limit on tokens, or try" if reason == "length" else "Try"
        cause = f"its finish_reason is {self._quoted(reason)}"
        raise JudgeError(f"did not end with one clear verdict: {cause}. {remedy} another `model`.")

    def _quoted(self, value: object) -> str:
        text = str(value)
        return repr((text.replace(self._key, "[key]") if self._key else text)[-300:])  # some servers repeat a key


def read_verdict(content: str, verdicts: Sequence[str], case: str = "") -> str | None:
    """The verdict with which a reply ends, unless it is quoted or the reply also states another.

    Where the `case` itself writes a verdict, which the reply might only repeat, one needs a line of its own.
    """
    said = content.rpartition("</think>")[2]
    if "<think>" in said:
        return None
    known = {verdict.lower(): verdict for verdict in verdicts}
    word = f"({'|'.join(map(re.escape, known))})"
    lines = [line.strip() for line in _QUOTATION.sub("\N{HORIZONTAL ELLIPSIS}", _unmarked(said)).strip().splitlines()]
    lead = "^verdict: ?" if "verdict:" in _unmarked(case) else _STATEMENT
    stated = {found for line in lines for found in re.findall(rf"{_STATEMENT}{word}(?=[.!]|$)", line)}
    stated = stated or {found[1] for line in lines if (found := re.fullmatch(rf"{word}\.?", line))}
    last = re.search(rf"(?:^|{lead}){word}\.?$", lines[-1]) if lines else None
    return known[last[1]] if last and stated == {last[1]} else None


def _unmarked(text: str) -> str:
    return re.sub("[*_`#]", "", text.lower())


def _is_busy(reply: Reply) -> bool:
    return is_busy(reply) and _error(reply).get("code") != "insufficient_quota"


def _error(reply: Reply) -> dict[str, Any]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(reply.body)["error"])
    return {}


def _endpoint(url: str | None) -> str:
    parts = urlsplit(url or "")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(
            "The judge needs the option `url`: the http or https address of an OpenAI-compatible server, "
            "such as http://localhost:8000/v1."
        )
    if "@" in parts.netloc:
        raise ValueError("The judge's `url` holds a login. Put the key in the variable that `api_key_env` names.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=f"{path}/chat/completions").geturl()


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP client's own complaint would quote it
        raise ValueError(f"{variable} holds a line break or another character that no key has. Set it again.")
    return key


def as_data(value: Any) -> str:
    """JSON on one line, which a text cannot leave, and in which nothing spells a chat template's control token."""
    written = json.dumps(value, ensure_ascii=False, default=str)
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", written)
