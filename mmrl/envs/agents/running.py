"""Runs an agent for one episode: a Python function on a thread, or a command in a process."""

import asyncio
import inspect
import json
import os
import shlex
import shutil
import subprocess
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import psutil

from mmrl.errors import InputError, explaining

LOOPBACK = "127.0.0.1"


class Crashed(InputError):
    """An agent raised or exited with an error. Its worker is sound, and so is not replaced."""


class Running(NamedTuple):
    """An agent at work."""

    result: Future[Any]
    stop: Callable[[], object]


class Program(Protocol):
    """Starts an agent on a task, given the endpoint's address and the episode's key."""

    def __call__(self, url: str, key: str, task: dict[str, Any]) -> Running: ...


class Function:
    """`agent(client, task, **options)`. An `async def` gets an `AsyncOpenAI`, and any other an `OpenAI`."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        with explaining("An agent is called as agent(client, task, **env.options)", TypeError):
            inspect.signature(function).bind(None, None, **options)
        with explaining("An agent's client needs the package openai", ImportError, remedy="Run `pip install openai`."):
            import openai
        self._function, self._loop = partial(function, **options), None
        # A step may wait long for its batch, and a repeated call would be another step. No proxy knows this loopback.
        common: dict[str, Any] = {"api_key": "unset", "timeout": None, "max_retries": 0}
        if inspect.iscoroutinefunction(function):
            self._client: Any = openai.AsyncOpenAI(
                http_client=openai.DefaultAsyncHttpxClient(trust_env=False), **common
            )
            self._loop = asyncio.new_event_loop()  # one for all episodes, since an agent's module may hold on to it
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        else:
            self._client = openai.OpenAI(http_client=openai.DefaultHttpxClient(trust_env=False), **common)

    def __call__(self, url: str, key: str, task: dict[str, Any]) -> Running:
        run = partial(self._function, self._client.with_options(base_url=url, api_key=key), task)
        if self._loop is None:
            return Running(_on_a_thread(run), stop=lambda: None)  # its next call fails, which ends it
        awaited = asyncio.run_coroutine_threadsafe(_awaited(run), self._loop)
        return Running(awaited, awaited.cancel)


class Process:
    """A command that reads `OPENAI_BASE_URL` and `OPENAI_API_KEY`, and the task as JSON from its standard input."""

    def __init__(self, run: str | list[str], prints: Literal["reward", "answer"]) -> None:
        with explaining("env.options.run cannot be split into words", ValueError):
            self._words, self._prints = shlex.split(run) if isinstance(run, str) else list(map(str, run)), prints
        if not (self._words and shutil.which(self._words[0])):
            raise InputError(f"env.options.run: there is no program {''.join(self._words[:1])!r}.")
        if prints not in ("reward", "answer"):
            raise InputError(f"env.options.prints is {prints!r}. It says what the last line is: reward or answer.")

    def __call__(self, url: str, key: str, task: dict[str, Any]) -> Running:
        direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
        variables = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": key}
        environment, pipe = os.environ | variables | {"no_proxy": direct, "NO_PROXY": direct}, subprocess.PIPE
        process = psutil.Popen(self._words, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)
        return Running(_on_a_thread(partial(self._outcome, process, task)), partial(_kill, process))

    def _outcome(self, process: Any, task: dict[str, Any]) -> float | str:
        last, complaint = map(_last_line, process.communicate(json.dumps(task).encode() + b"\n"))
        if process.returncode:
            raise Crashed(f"the agent exited with status {process.returncode}: {complaint:.300}")
        try:
            return last if self._prints == "answer" else float(last)
        except ValueError:
            remedy = "If that is its answer, set env.options.prints=answer and rewards=[verifier]."
            raise Crashed(f"the agent's last line is {last!r:.60}, and no reward. {remedy}") from None


def _last_line(output: bytes) -> str:
    return "".join(output.decode(errors="replace").strip().splitlines()[-1:])


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        for own in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                own.kill()


def _on_a_thread(run: Callable[[], Any]) -> Future[Any]:
    result: Future[Any] = Future()

    def finish() -> None:
        try:
            result.set_result(run())
        except BaseException as error:  # `sys.exit` too
            result.set_exception(_crash(error))

    threading.Thread(target=finish, daemon=True).start()
    return result


async def _awaited(run: Callable[[], Any]) -> Any:
    try:
        return await run()
    except (Exception, SystemExit) as error:
        raise _crash(error) from None


def _crash(error: BaseException) -> Crashed:
    if isinstance(error, Crashed):
        return error
    own = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "/lib/python" not in frame.filename]
    place = f" at {own[-1].filename} line {own[-1].lineno}" if own else ""
    return Crashed(f"the agent raised {type(error).__name__}{place}: {error!s:.300}")
