"""The public API. `lazy_loader` reads this file, so a name that is added here is exported."""

# isort: skip_file
from .agent import Agent as Agent, load_agent as load_agent
from .api.evaluating import compare as compare, evaluate as evaluate, score as score
from .api.exporting import export as export, merge as merge, push as push
from .api.frames import frames as frames
from .api.mixtures import fit_mixture as fit_mixture
from .api.pages import demo as demo, report as report
from .api.predicting import predict as predict
from .api.serving import serve_robot as serve_robot
from .api.sweeping import sweep as sweep
from .api.training import Run as Run, check as check, plan as plan, train as train
from .algorithms.batch import TokenBatch as TokenBatch
from .config.needs import needs as needs
from .envs.android import Android as Android
from .envs.base import Env as Env, Transition as Transition
from .envs.desktop import Desktop as Desktop
from .envs.tools.definition import Box as Box, Span as Span, tool as tool
from .envs.web import WebApp as WebApp
from .errors import InputError as InputError, InvalidAction as InvalidAction, RunError as RunError
from .modalities import register_modality as register_modality
from .modalities.base import Modality as Modality
from .modalities.document import Document as Document
from .models.families.generic import GenericFamily as GenericFamily
from .models.families.text import TextFamily as TextFamily
from .rewards.functions import reward as reward
from .robots.envs.base import RobotEnv as RobotEnv
from .runs.callbacks import Callback as Callback, Training as Training
from .types import (
    Action as Action,
    Camera as Camera,
    Command as Command,
    Episode as Episode,
    Image as Image,
    Medium as Medium,
    RobotState as RobotState,
    Screenshot as Screenshot,
    Task as Task,
    Video as Video,
    View as View,
)

__version__: str
