"""The HTTP client of an engine that `mmrl serve` runs. It needs no vLLM."""

import time
from http import HTTPStatus

import tenacity

from mmrl.errors import InputError, RunError
from mmrl.hosts import LINK_TIMEOUT, keep_alive_options
from mmrl.http_client import request
from mmrl.log import log
from mmrl.rollout.vllm.messages import (
    ANSWERS,
    CONTENT_TYPE,
    KEY_VARIABLE,
    PATH,
    Answer,
    Message,
    Tensors,
    authorization,
    pack,
)

ATTEMPTS = 5  # with pauses of 1, 2, 4 and 8 s
_RESUME = "Once `mmrl serve` runs there, the same command resumes the run from its last checkpoint."


class Client:
    """Sends an engine's calls to the server at `url`, and repeats those whose connection fails."""

    def __init__(self, url: str, timeout: float, link_timeout: int = LINK_TIMEOUT) -> None:
        self._url, self._timeout, self._link_timeout = url.rstrip("/") + PATH, timeout, link_timeout
        self._name = f"The vLLM server at {url}"
        self._headers = {"Content-Type": CONTENT_TYPE} | ({"Authorization": key} if (key := authorization()) else {})

    def call(self, message: Message, tensors: Tensors) -> list[Answer]:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(),
            before_sleep=self._warn,
            sleep=time.sleep,
            reraise=True,
        )
        try:
            return retrying(self._post, pack(message, tensors))
        except ConnectionError as error:
            raise RunError(f"{self._name} failed {ATTEMPTS} attempts: {error}. {_RESUME}") from None

    def close(self) -> None:
        """The server stays up for the next run."""

    def _warn(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        log.warning(f"{self._name} failed: {error}. Trying again in {state.upcoming_sleep:g} s.")

    def _post(self, body: bytes) -> list[Answer]:
        started, link = time.monotonic(), self._link_timeout
        try:
            options = keep_alive_options(link)
            reply = request(
                self._url, body, self._headers, timeout=self._timeout, connect_timeout=link, socket_options=options
            )
        except TimeoutError:
            if time.monotonic() - started < self._timeout:  # so it was the connection that timed out
                raise ConnectionError(f"its host was silent for run.link_timeout, {link} s") from None
            late = f"{self._name} gave no answer in {self._timeout:g} s. If it is only slow, raise vllm.timeout."
            raise RunError(f"{late} {_RESUME}") from None
        status, is_ours = reply.status, reply.headers.get("Content-Type") == CONTENT_TYPE
        if is_ours and status == HTTPStatus.OK:
            return ANSWERS.validate_json(reply.body)
        if is_ours and status == HTTPStatus.UNAUTHORIZED:
            raise InputError(f"{self._name} needs its key. Set {KEY_VARIABLE} as it was set for `mmrl serve`.")
        if is_ours:
            raise (InputError if status == HTTPStatus.BAD_REQUEST else RunError)(reply.body.decode(errors="replace"))
        if status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT):
            raise ConnectionError(f"status {status}")
        raise InputError(
            f"{self._name} answered with status {status}, and not as mmrl's does. "
            "Start it with `mmrl serve`, of this version of mmrl."
        )
