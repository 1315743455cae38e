"""The loggers. Each is made and called in its own process, which alone imports its package."""

import io
import os
import re
import secrets
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from mmrl.runs import files
from mmrl.runs.tracking.entries import Entry, Rollouts
from mmrl.runs.videos import FRAMES_A_SECOND


class _Logger:
    def __call__(self, method: str, *arguments: Any) -> None:
        getattr(self, method)(*arguments)


class Wandb(_Logger):
    """Logs to Weights & Biases. WANDB_PROJECT, WANDB_MODE and its other variables hold as usual."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], steps_done: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        known = folder / "id"
        name = known.read_text().strip() if known.exists() else secrets.token_hex(6)
        self._wandb = wandb
        self._run = wandb.init(
            id=name,
            resume="allow",
            dir=folder.parent,
            project=os.environ.get("WANDB_PROJECT", "mmrl"),
            name=os.environ.get("WANDB_NAME", folder.parent.name),
            # This process's statistics would say nothing about training, and gathering them asks a cloud's metadata.
            settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off", quiet=True),
        )
        files.write_text(known, name)
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # wandb's own cannot go back to a checkpoint

    def write(self, entries: Sequence[Entry]) -> None:
        wandb = self._wandb
        for entry in entries:
            values: dict[str, Any] = {"step": entry.step, **entry.numbers}
            if entry.samples:
                rows = [
                    [own.png and wandb.Image(PIL.Image.open(io.BytesIO(own.png))), own.prompt, own.answer, *response]
                    for own in entry.samples
                    for response in own.responses
                ]
                values["rollouts"] = wandb.Table(["image", "prompt", "answer", "response", "reward"], rows)
            values |= {f"episodes/{video.stem}": wandb.Video(str(video), format="mp4") for video in entry.videos}
            self._run.log(values)

    def close(self) -> None:
        self._run.finish()


class TensorBoard(_Logger):
    """Writes TensorBoard's event files."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], steps_done: int) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        is_resumed, self._writer = folder.exists(), EventFileWriter(str(folder))
        # Readers forget what a stopped run wrote from this step on, but for a folder's first such mark.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(
            self._event(wall_time=time.time(), step=is_resumed * (steps_done + 1), session_log=start)
        )

    def write(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            summary = self._summary()
            for name, value in entry.numbers.items():
                summary.value.add(tag=name, simple_value=value)
            for number, own in enumerate(entry.samples, start=1):
                _add_text(summary, f"rollouts/{number}", _listed(own))
                if own.png:
                    _add_picture(summary, f"images/{number}", own.png)
            for video in entry.videos:
                _add_picture(summary, f"episodes/{video.stem}", _as_gif(video))
            self._writer.add_event(self._event(wall_time=time.time(), step=entry.step, summary=summary))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class MLflow(_Logger):
    """Logs to the server or the store in MLFLOW_TRACKING_URI, and to the experiment in MLFLOW_EXPERIMENT_NAME."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], steps_done: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        folder.mkdir(exist_ok=True)
        self._client = client = mlflow.MlflowClient(
            os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/runs.db")
        )
        self._metric, known = mlflow.entities.Metric, folder / "id"
        if not known.exists():
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "mmrl")
            artifacts = None if "MLFLOW_TRACKING_URI" in os.environ else str(folder)
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name, artifacts)
            run = client.create_run(experiment, run_name=folder.parent.name).info.run_id
            client.log_batch(run, params=[mlflow.entities.Param(key, str(own)[:6000]) for key, own in settings.items()])
            files.write_text(known, run)
        self._run = known.read_text().strip()
        client.update_run(self._run, "RUNNING")

    def write(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            named = ((re.sub(r"[^\w /-]", "_", name), value) for name, value in entry.numbers.items())
            now = round(1000 * time.time())
            self._client.log_batch(self._run, [self._metric(name, value, now, entry.step) for name, value in named])
            if entry.samples:
                text = "\n\n".join(map(_listed, entry.samples))
                self._client.log_text(self._run, text, f"rollouts/step_{entry.step:06}.txt")
            for video in entry.videos:
                self._client.log_artifact(self._run, str(video), f"episodes/step_{entry.step:06}")

    def close(self) -> None:
        self._client.set_terminated(self._run)


def _listed(own: Rollouts) -> str:
    lines = [own.prompt, *[f"Answer: {own.answer}"] * bool(own.answer), ""]
    return "\n".join(lines + [f"{reward:7.3f}  {response}" for response, reward in own.responses])


def _add_text(summary: Any, tag: str, text: str) -> None:
    """TensorBoard reads Markdown, in which indented lines stay as they are."""
    value = summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", "DT_STRING"
    value.tensor.string_val.append(textwrap.indent(text, "    ").encode())


def _add_picture(summary: Any, tag: str, data: bytes) -> None:
    width, height = PIL.Image.open(io.BytesIO(data)).size
    summary.value.add(tag=tag, image={"width": width, "height": height, "encoded_image_string": data})


def _as_gif(video: Path) -> bytes:
    import av

    with av.open(str(video)) as container:
        first, *later = (frame.to_image() for frame in container.decode(video=0))
    first.save(
        file := io.BytesIO(), "GIF", save_all=True, append_images=later, duration=1000 // FRAMES_A_SECOND, loop=0
    )
    return file.getvalue()


LOGGERS = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": MLflow}
