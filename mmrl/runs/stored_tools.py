"""Finds the tools that a trained model only names, since they are code or their options name files or hosts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmrl.config.python_call import Tools
from mmrl.config.recipes import config_from
from mmrl.config.secrets import with_secrets
from mmrl.config.tasks import TaskSettings, ToolConfig
from mmrl.envs.tools.definition import BUILT_IN, GivenTools
from mmrl.errors import InputError
from mmrl.grouping import grouped
from mmrl.user_code import FROM_PYTHON


class _Given(NamedTuple):
    entry: ToolConfig
    code: Any  # a function, a class, or the name of one


def supplied_tools(
    settings: Sequence[TaskSettings], given: Tools, stored: Sequence[ToolConfig], runs_stored_code: bool
) -> GivenTools:
    """The code and options for each tool that the portable `settings` only name.

    Those that are `given` are matched by name, and several of one name in order. `stored` are the run's own entries
    that can be trusted. They supply options that are not given, built-in tools, and with `runs_stored_code` any.
    """
    wanted = {own.name: own for source in settings for own in source.tools.entries if not own.is_portable}
    offered = grouped(map(_read, given), lambda own: own.entry.title)
    trained = {entry.portable: entry for entry in stored if not entry.is_portable}
    found: dict[str, Mapping[str, Any]] = {}
    for title, entries in grouped(wanted.values(), lambda entry: entry.title).items():
        tools = offered.pop(title, [])
        tools *= len(entries) if len(tools) == 1 and not tools[0].entry.options else 1  # one serves with any options
        if tools and len(tools) != len(entries):
            raise _refusal(wanted)
        for place, name in enumerate(entry.name for entry in entries):
            own = trained.get(name)
            if tools:
                entry, code = tools[place]
            elif own and (own.name in BUILT_IN or (runs_stored_code and not own.name.startswith(FROM_PYTHON))):
                entry, code = own, own.name
            else:
                raise _refusal(wanted)
            options = (entry if entry.options or own is None else own).options
            if "#" in name and not options:
                raise _refusal(wanted)
            found[name] = {"name": code, "options": _with_secrets(options)}
    if offered:
        raise _refusal(wanted)
    return found


def _read(tool: Any) -> _Given:
    written = dict(tool) if isinstance(tool, Mapping) else {"name": tool}
    code = written.get("name")
    name = code if isinstance(code, str) else FROM_PYTHON + getattr(code, "__name__", type(code).__name__)
    (entry,) = config_from({"tools": [written | {"name": name}]}).tools.entries
    return _Given(entry, entry.name if isinstance(code, str) else code)


def _with_secrets(options: Mapping[str, Any]) -> Mapping[str, Any]:
    return with_secrets(config_from({"tools": [{"name": "any", "options": options}]})).tools.entries[0].options


def _refusal(wanted: Mapping[str, ToolConfig]) -> InputError:
    def form(name: str, title: str) -> str:
        code = f'"{title}"' if title in BUILT_IN else title
        return f'{{"name": {code}, "options": {{...}}}}' if "#" in name else code

    forms = ", ".join(form(name, entry.title) for name, entry in wanted.items())
    return InputError(f"This model was trained with {len(wanted)} tools of your own. Pass tools=[{forms}].")
