"""A guessing game behind OpenEnv's own server, on the listening socket whose descriptor is the argument."""

import base64
import io
import socket
import sys

sys.modules["gradio"] = None  # OpenEnv then leaves its web page out, which takes seconds to import

import PIL.Image  # noqa: E402
import uvicorn  # noqa: E402
from fastapi import FastAPI  # noqa: E402
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app  # noqa: E402


class Guess(Action):
    number: int


class Move(Action):
    number: int
    remark: str


class Hint(Observation):
    hint: str = ""
    picture: str | None = None
    camera: list | None = None


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, least=1, **_):
        self.secret = least + seed
        PIL.Image.new("RGB", (32, 24), "red").save(file := io.BytesIO(), "PNG")
        return Hint(hint="Guess.", picture=base64.b64encode(file.getvalue()).decode(), camera=[[[0, 9, 0]] * 20] * 16)

    def step(self, action, **_):
        if action.number == 13:
            raise ValueError("Unlucky.")
        if action.number in (self.secret, 0):
            return Hint(done=True, reward=float(action.number > 0), metadata={"won": action.number > 0})
        return Hint(hint="Higher." if action.number < self.secret else "Lower.")

    @property
    def state(self):
        return State()


app = FastAPI()
app.mount("/one", create_fastapi_app(Game, Move, Hint))
app.mount("/many", create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=8))
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
