"""Tools with options and with state, and the built-in ones that use those: search, memory and mcp."""

import json
import math
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from mmrl.config.recipes import config_from, load_config
from mmrl.config.secrets import without_secrets
from mmrl.config.tasks import ToolsConfig
from mmrl.envs.tools.definition import load_tools
from mmrl.envs.tools.mcp_server import McpServer
from mmrl.envs.tools.memory import Memory
from mmrl.envs.tools.search import Search
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.image import load_image
from mmrl.runs.prompting import only_portable
from mmrl.runs.stored_tools import supplied_tools
from mmrl.types import Ending
from tests.support import tools
from tests.support.rollouts import results, rolled_out
from tests.support.tools import own

SERVER = [sys.executable, str(Path(tools.__file__).with_name("mcp_server.py"))]


def entry(name, **options):
    return {"name": name, "options": options}


def texts(episode):
    return [result.text for result in results(episode)]


def load(*entries):
    return load_tools(ToolsConfig(use=entries))


def test_each_episode_has_its_own_instance_which_is_closed_at_its_end(tiny, tmp_path):
    used = [entry(own("Counter"), closings=tmp_path / "closed", step=10), entry(own("greet"), greeting="Hi")]
    scripts = (
        ["count()", "misbehave('crash')", "count(2)", "a"],
        ["count(5)", "greet('Jo')", "greet('Jo', greeting='Bye')", "b"],
        ["count(7)", "fail('litter')", "count()", "count()"],  # which is cut off
        ["c"],
    )
    _, (first, second, third, _) = rolled_out(tiny(), [*used, own("misbehave")], [], *scripts)
    assert (texts(first)[::2], texts(second)[:2]) == (["10", "30"], ["50", "Hi Jo"])
    assert "greeting: Extra inputs" in texts(second)[2]
    assert [list(tool.parameters["properties"]) for tool in first.task.tools[:3]] == [
        ["times"],
        ["how"],
        ["name", "times"],
    ]
    assert sorted((tmp_path / "closed").read_text().split()) == ["0", "30", "50", "80"]  # the first was the check's
    assert not Path(texts(third)[1]).exists()


def test_a_slow_call_costs_only_its_own_state_and_a_crash_loses_the_episodes_beside_it(tiny, tmp_path):
    scripts = ["count()", "fail('hang')", "count()", "fail('crash')", "count()", "a"], [*["count()"] * 5, "b"]
    limits = {"tools.max_calls": 5, "tools.timeout": 1}
    _, (wild, other) = rolled_out(tiny(), [entry(own("Counter"), closings=tmp_path / "closed")], [], *scripts, **limits)
    assert texts(wild)[::2] == ["1", "1", "1"]
    assert all("gone" in text for text in texts(wild)[1::2])
    assert (texts(other), len(other.steps), other.ending) == (["1", "2"], 3, Ending.LOST)  # and never a wrong count


def test_an_error_that_stops_the_rollouts_still_closes_the_instances(tiny, tmp_path):
    with pytest.raises(IndexError):
        rolled_out(tiny(), [entry(own("Counter"), closings=tmp_path / "closed")], [], ["count(4)"])
    assert (tmp_path / "closed").read_text().split() == ["0", "4"]


def test_only_the_latest_calls_stay_in_the_context_and_notes_outlast_them(tiny):
    script = ["remember('k', 'plum')", "My report.\nrecall('x')", "recall()", "a"]
    renderer, (episode,) = rolled_out(tiny(), ["memory"], [], script, **{"tools.history": 1, "tools.describe": False})
    third, last = (renderer.decode(step.context.tokens) for step in episode.steps[2:])
    assert [word in third for word in ("What?", "My report.", "no such note", "plum")] == [True, True, True, False]
    assert [word in last for word in ("What?", "My report.", "k: plum")] == [True, False, True]


def test_memory_adds_updates_and_deletes_within_its_size():
    memory = Memory(characters=12)
    for key, text in (("a", "1"), ("b", "2"), ("a", "3")):
        memory.remember(key, text)
    with pytest.raises(InvalidAction, match="12 characters"):
        memory.remember("c", "too long")
    assert (memory.recall(), memory.forget("a"), memory.recall("b"), memory.recall()) == (
        "a: 3\nb: 2",
        "Deleted.",
        "2",
        "b: 2",
    )


def test_bad_options_and_classes_are_refused():
    class Idle:
        def close(self): ...

    class Broken:
        def __init__(self):
            raise KeyError("database")

    mistakes = {
        "has no option memory. Did you mean memory_mb": entry("python", memory=1),
        "option characters of memory: Input should be": entry("memory", characters="many"),
        "needs the option path": "search",
        "greet has no option greting": entry(own("greet"), greting="Hi"),
        "either a `command` or a `url`": "mcp",
        "collection /nowhere not found": entry("search", path="/nowhere"),
    }
    for reason, written in mistakes.items():
        with pytest.raises(InputError, match=reason):
            load(written)
    for reason, kind in {"offers no tool": Idle, "cannot be used. KeyError": Broken}.items():
        with pytest.raises(InputError, match=reason):
            load_tools(ToolsConfig(use=["<python>:kind"]), {"<python>:kind": kind})
    with pytest.raises(InputError, match=r"Unknown key tools.use.0.option. Did you mean options"):
        config_from({"tools": [{"name": "search", "option": {}}]})


def test_a_recipes_paths_are_its_own_and_an_override_reaches_one_option(tmp_path):
    (tmp_path / "server.py").touch()
    used = [entry("search", path="wiki"), entry("mcp", command=["python", "server.py"]), {"name": "zoom"}]
    (recipe := tmp_path / "recipe.yaml").write_text(
        json.dumps({"tools": used, "data": {"train": [{"path": "a.csv", "tools": ["memory"]}]}})
    )
    config = load_config(recipe, {"tools.use.0.options.results": 5, "data.train.0.tools.use.0.options.characters": 9})
    assert config.tools.model_dump()["use"] == [
        entry("search", path=str(tmp_path / "wiki"), results=5),
        entry("mcp", command=["python", str(tmp_path / "server.py")]),
        "zoom",
    ]
    assert config.source_settings()[0].tools.entries[0].options == {"characters": 9}


def test_search_ranks_by_bm25(tmp_path):
    passages = ["red fox", "red red red fox den hill", "blue fox", "den", *(f"other {n}" for n in range(6))]
    (file := tmp_path / "passages.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in passages))
    mean = sum(len(text.split()) for text in passages) / len(passages)

    def bm25(text):
        words, total = text.split(), 0
        for word in ("red", "den"):
            f, n = words.count(word), sum(word in other.split() for other in passages)
            total += math.log((10 - n + 0.5) / (n + 0.5)) * 2.2 * f / (f + 0.3 + 0.9 * len(words) / mean)
        return total

    best = sorted(passages, key=bm25, reverse=True)[:3]
    assert Search(str(file)).search('"Red" AND den*') == "\n".join(f"[{n}] {text}" for n, text in enumerate(best, 1))
    assert Search(str(file)).search("green") == "Nothing was found."
    with pytest.raises(InvalidAction, match="no words"):
        Search(str(file)).search("?!")


def test_search_reads_a_folder_and_notices_a_change(tmp_path):
    (tmp_path / "notes.md").write_text("one two\n\nthree\n\nfour five six seven cafés\n\n東京は首都")
    (tmp_path / "._notes.md").write_bytes(b"\0\5")
    (rows := tmp_path / "rows.JSONL").write_text('{"title": "Oslo", "text": "A port."}\n')
    search = Search(str(tmp_path), results=1, passage_words=3)
    digest = search.check()
    found = [search.search(query) for query in ("three", "cafe", "首都", "oslo")]
    assert found == [
        "[1] one two three",
        "[1] seven cafés",
        "[1] 首都",
        "[1] Oslo: A port.",
    ]
    rows.touch()
    assert search.check() == digest
    rows.write_text('{"contents": "A town."}\n')
    assert search.check() != digest
    rows.write_text('{"contents": "A town."}\n{"body": ""}')
    with pytest.raises(InputError, match=r"rows\.JSONL line 2: it has no `text`"):
        search.check()


@pytest.mark.slow
def test_each_episode_starts_its_own_mcp_server(tiny, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "swordfish")
    monkeypatch.setenv("OTHER_KEY", "tuna")
    before = set(psutil.Process().children(recursive=True))
    scripts = (
        ["add_item('pear')", "photo(20)", "add_item('plum')", "wait()", "a"],
        ["add_item('fig')", "photo('wide')", "variable('SHOP_KEY')", "variable('OTHER_KEY')", "b"],
    )
    used, limits = [entry("mcp", command=SERVER, variables=["SHOP_KEY"])], {"tools.max_calls": 4, "tools.timeout": 2}
    _, (first, second) = rolled_out(tiny(), used, [], *scripts, **limits)
    assert texts(first)[:3] == ["pear", "Here:", "pear plum"]
    assert "deadline of 2 s" in texts(first)[3]
    assert load_image(results(first)[1].images[0].source).size == (20, 8)
    assert (texts(second)[0], texts(second)[2:], second.steps[1].invalid) == ("fig", ["***", "unset"], True)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_an_mcp_server_at_a_url_is_reached_with_a_token(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as port:
        url = f"http://127.0.0.1:{port.getsockname()[1]}/mcp?key=swordfish"
        with subprocess.Popen([*SERVER, str(port.fileno())], pass_fds=[port.fileno()]) as server:
            try:
                with pytest.raises(InputError, match=r"key=\*\*\* cannot be reached") as refusal:
                    load(entry("mcp", url=url))
                assert "swordfish" not in str(refusal.value)
                monkeypatch.setenv("SHOP_TOKEN", "open-sesame")
                with closing(McpServer(url=url, token_variable="SHOP_TOKEN", only=("add-item",), prefix="a_")) as shop:
                    assert [tool["name"] for tool in shop.list_tools()] == ["a_add_item"]
                    assert shop.call_tool("a_add_item", {"item": "pear"}) == "pear"
            finally:
                server.kill()


def test_an_mcp_server_that_cannot_start_is_refused_with_its_last_words():
    with pytest.raises(InputError, match="It printed: no database"):
        load(entry("mcp", command=[sys.executable, "-c", "import sys; sys.exit('no ' + 'database')"]))


def test_a_run_stores_no_secret_of_a_tools_url():
    used = [entry("mcp", url="https://me:swordfish@host/mcp?shop=swordfish")]
    config = config_from({"tools": used, "data.train": [{"path": "a.csv", "tools": used}]})
    assert "swordfish" not in json.dumps(without_secrets(config.flat()))


def test_an_export_names_no_command_or_file_even_if_its_manifest_was_edited():
    used = [
        entry("mcp", command=["true"]),
        entry("search", path="/a"),
        "/a.py:f",
        entry("python", memory_mb=99),
        "zoom",
    ]
    kept = only_portable({"tools": {"use": used}, "env": {"name": "/a.py:Env"}, "rewards": ["/a.py:f"]})
    assert [name.partition("#")[0] for name in kept["tools"]["use"][:3]] == [
        "<python>:mcp",
        "<python>:search",
        "<python>:f",
    ]
    assert kept == {"env": {}, "tools": {"use": [*kept["tools"]["use"][:3], *used[3:]]}} == only_portable(kept)


def test_a_models_tools_come_from_its_trusted_run_or_are_given_again():
    trained = config_from(
        {"tools": [entry("search", path="/a"), entry("search", path="/b"), entry("/c.py:greet", times=2)]}
    )
    stored = trained.tools.entries
    settings = [config_from({"tools": [own.portable]}).task_settings() for own in stored]

    def supplied(given, stored=(), runs_code=False):
        return list(supplied_tools(settings, given, stored, runs_code).values())

    searches = [entry("search", path="/a"), entry("search", path="/b")]
    assert supplied([tools.greet], stored) == [*searches, entry(tools.greet, times=2)]
    assert supplied([], stored, runs_code=True) == [*searches, entry("/c.py:greet", times=2)]
    assert supplied(given := [*searches[::-1], entry(tools.greet, times=3)]) == given
    for given, trusted in (([], stored), ([*searches, tools.greet], ()), ([searches[0], tools.greet], stored)):
        with pytest.raises(InputError, match=r'Pass tools=\[\{"name": "search", "options"'):
            supplied(given, trusted)
