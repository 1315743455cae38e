"""Serves a trained policy to a robot."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from mmrl.errors import InputError, explaining
from mmrl.loopback import is_loopback
from mmrl.redaction import redacting_errors
from mmrl.robots.clients import Client, instruction_of
from mmrl.runs.named_models import ModelName, NamedModel
from mmrl.serving import KEY_VARIABLE, server_key
from mmrl.types import Orientation


@contextmanager
def serve_robot(
    model: ModelName,
    overrides: Mapping[str, Any] | None = None,
    *,
    client: str | None = None,
    cameras: Mapping[str, str] | None = None,
    state: Sequence[str] | str | None = None,
    orientation: Orientation | None = None,
    prompt: str = "",
    checkpoint: str | int = "best",
    host: str = "127.0.0.1",
    port: int = 8000,
) -> Iterator[str]:
    """Serve a run or an export over openpi's websocket protocol within a `with` block, which is given its address.

    `client` names one of openpi's examples: `libero`, `droid` or `aloha`. For another, `cameras` gives the key of each
    of the policy's cameras, `state` the keys whose values make the state, and `orientation` how the pictures lie.
    `prompt` is the instruction for observations that have none.
    """
    with redacting_errors():
        if not ((key := server_key()) or is_loopback(host)):
            raise InputError(
                f"Whoever reaches --host {host} could use the policy, so the server needs a key. "
                f"Set {KEY_VARIABLE} to a secret, and give the robot's client the same as api_key."
            )
        with explaining("A robot cannot be served", ImportError, remedy="Run `pip install msgpack 'websockets>=17'`."):
            from mmrl.serving.openpi import serving
        named = NamedModel.find(model, checkpoint)
        if (embodiment := named.embodiment()) is None:
            raise InputError(f"{named.title} is not a run or an export that was trained with robot.head.")
        sender = Client.for_policy(
            embodiment, client, cameras, [state] if isinstance(state, str) else state, orientation
        )
        config = named.config(overrides or {})

        from mmrl.agent import open_agent

        agent = open_agent(named, config, tools=())
    needs_prompt = "language" in config.robot.reads and not named.prompting.template

    def infer(message: Mapping[str, Any]) -> dict[str, Any]:
        observation = sender.read(message, embodiment.state_size)
        if not (instruction := instruction_of(message) or prompt) and needs_prompt:
            raise InputError("The observation has no prompt. Send one, or start the server with --prompt.")
        agent.reset(instruction)  # the protocol has no episodes, and a robot's policy has no memory
        return {"actions": agent.act(observation).controls}

    moves = {"chunk": config.robot.chunk, "low": embodiment.low, "high": embodiment.high}
    with serving(infer, asdict(sender) | {"state_size": embodiment.state_size} | moves, host, port, key) as address:
        yield address
