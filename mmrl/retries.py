"""Which failed HTTP requests are worth repeating, and after how long. Downloads and judges add when to stop."""

import math
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import tenacity

from mmrl.http_client import BadAddress, Reply

RATE_LIMITED = 429
_LONGEST_PAUSE, _LONGEST_ASKED_PAUSE = 30.0, 120.0  # seconds


def is_busy(reply: Reply) -> bool:
    """Whether the status says that the same request may succeed later."""
    return reply.status in (408, 409, RATE_LIMITED) or reply.status >= 500


def may_pass(error: BaseException) -> bool:
    """Whether a request that got no whole reply may get one later."""
    return isinstance(error, ConnectionError | TimeoutError) and not isinstance(error, BadAddress)


def retry_policy(first_pause: float, is_busy: Callable[[Reply], bool] = is_busy) -> dict[str, Any]:
    """Arguments for tenacity's `Retrying` or `AsyncRetrying`, which then gives the last try's reply or error.

    Pauses double from `first_pause` seconds, with jitter, unless the server asks for one.
    """

    def pause(state: tenacity.RetryCallState) -> float:
        asked = (reply := latest_reply(state)) and asked_pause(reply.headers)
        doubled = min(first_pause * 2.0 ** min(state.attempt_number - 1, 16), _LONGEST_PAUSE)
        return asked or doubled * random.uniform(0.75, 1)

    return {
        "retry": tenacity.retry_if_exception(may_pass) | tenacity.retry_if_result(is_busy),
        "wait": pause,
        "retry_error_callback": lambda state: state.outcome and state.outcome.result(),
    }


def latest_reply(state: tenacity.RetryCallState) -> Reply | None:
    return state.outcome.result() if state.outcome and not state.outcome.failed else None


def asked_pause(headers: Mapping[str, str]) -> float | None:
    """The seconds that `retry-after-ms` or `Retry-After` ask for, the latter as a number or a date, up to a limit."""
    seconds, after = math.nan, headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        seconds = parsedate_to_datetime(after).timestamp() - time.time()
    for text, unit in ((after, 1), (headers.get("retry-after-ms", ""), 1e-3)):
        with suppress(ValueError):
            seconds = float(text) * unit
    return min(seconds, _LONGEST_ASKED_PAUSE) if seconds > 0 else None
