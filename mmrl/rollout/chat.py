"""The transcript of an agent's episode, in which each call brings its own chat."""

from bisect import bisect_left
from dataclasses import dataclass, fields, replace

from mmrl.errors import InputError
from mmrl.rollout.transcript import Interface, Transcript
from mmrl.syntax import thoughts
from mmrl.types import Action, ChatReply, ChatRequest, Context, Observation, Task


class ChatInterface(Interface):
    """Shows the policy what an agent sends, and nothing else."""

    def begin(self, task: Task, observation: Observation) -> "ChatTranscript":
        if task.tools:
            raise InputError("an agent brings its own tools. Unset `tools` for its source.")
        assert isinstance(observation, ChatRequest)
        return ChatTranscript(self, task, (observation,), (), self.fresh_context(task, observation))

    def fresh_context(self, task: Task, request: ChatRequest) -> Context:
        return self.renderer.start(*request.turns, tools=request.tools, reply_start=task.reply_start)


@dataclass(frozen=True, eq=False)
class ChatTranscript(Transcript):
    """A call that goes on from an earlier reply extends that step's context, and so keeps the sampled tokens."""

    interface: ChatInterface
    earlier: tuple[Context, ...] = ()  # of each step

    @property
    def request(self) -> ChatRequest:
        request = self.observations[-1]
        assert isinstance(request, ChatRequest)
        return request

    @property
    def max_new_tokens(self) -> int:
        return min(super().max_new_tokens, self.request.limit or super().max_new_tokens)

    def after(self, action: Action, observation: Observation) -> "ChatTranscript":
        assert isinstance(observation, ChatRequest)
        renderer, taken, earlier = self.interface.renderer, (*self.taken, action), (*self.earlier, self.context)
        if (step := observation.after) is None:
            context = self.interface.fresh_context(self.task, observation)
        else:
            context = renderer.extend(
                earlier[step], replace(taken[step], command=observation.called), *observation.turns
            )
        return ChatTranscript(self.interface, self.task, (*self.observations, observation), taken, context, earlier)

    def read(self, action: Action) -> Action:
        """Drops the tokens after a `stop` string, as if the sampler had ended there."""

        def text(count: int) -> str:
            return self.interface.renderer.response(self.context, action.tokens[:count])

        def has_stopped(count: int) -> bool:
            return any(stop in thoughts.outside_thought(text(count), thoughts.TAG) for stop in self.request.stop)

        if (end := bisect_left(range(len(action.tokens) + 1), True, key=has_stopped)) > len(action.tokens):
            return action
        kept = {name: getattr(action, name)[:end] for name in ("tokens", "log_probs", "versions")}
        return replace(action, **kept, text=text(end), cut_off=False)

    def for_env(self, action: Action) -> ChatReply:
        given = {own.name: getattr(action, own.name) for own in fields(action)}
        return ChatReply(**given, prompt_tokens=len(self.context.tokens))
