"""The trainer's end of the link."""

import time
from http import HTTPStatus

import tenacity

from mmrl.errors import InputError, RunError
from mmrl.hosts import keep_alive_options
from mmrl.http_client import request
from mmrl.log import log
from mmrl.serving import CONTENT_TYPE, KEY_VARIABLE, authorization

ATTEMPTS = 5  # with pauses of 1, 2, 4 and 8 s


class Link:
    """Sends calls to the server at `url`, and repeats those whose connection fails."""

    def __init__(self, url: str, path: str, section: str, command: str, timeout: float, link_timeout: int) -> None:
        """Messages name the recipe's `section` that sets it up, and the `command` that starts the server."""
        self._url, self._timeout, self._link_timeout = url.rstrip("/") + path, timeout, link_timeout
        self._name, self._section, self._command = f"The server at {url}", section, command
        self._resume = f"Once `{command}` runs there, the same command resumes the run from its last checkpoint."
        self._headers = {"Content-Type": CONTENT_TYPE} | ({"Authorization": key} if (key := authorization()) else {})

    def call(self, body: bytes) -> bytes:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(),
            before_sleep=self._warn,
            sleep=time.sleep,
            reraise=True,
        )
        try:
            return retrying(self._post, body)
        except ConnectionError as error:
            raise RunError(f"{self._name} failed {ATTEMPTS} attempts: {error}. {self._resume}") from None

    def _warn(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        log.warning(f"{self._name} failed: {error}. Trying again in {state.upcoming_sleep:g} s.")

    def _post(self, body: bytes) -> bytes:
        started, link = time.monotonic(), self._link_timeout
        try:
            options = keep_alive_options(link)
            reply = request(
                self._url, body, self._headers, timeout=self._timeout, connect_timeout=link, socket_options=options
            )
        except TimeoutError:
            if time.monotonic() - started < self._timeout:  # so it was the connection that timed out
                raise ConnectionError(f"its host was silent for run.link_timeout, {link} s") from None
            late = f"{self._name} gave no answer in {self._timeout:g} s."
            raise RunError(f"{late} If it is only slow, raise {self._section}.timeout. {self._resume}") from None
        status, is_ours = reply.status, reply.headers.get("Content-Type") == CONTENT_TYPE
        if is_ours and status == HTTPStatus.OK:
            return reply.body
        if is_ours and status == HTTPStatus.UNAUTHORIZED:
            raise InputError(f"{self._name} needs its key. Set {KEY_VARIABLE} as it was set for `mmrl serve`.")
        if is_ours:
            raise (InputError if status == HTTPStatus.BAD_REQUEST else RunError)(reply.body.decode(errors="replace"))
        if status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT):
            raise ConnectionError(f"status {status}")
        raise InputError(
            f"{self._name} answered with status {status}, and not as mmrl's does. "
            f"Start it with `{self._command}`, of this version of mmrl."
        )
