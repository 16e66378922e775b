"""Real Salt's answers about one tree. Salt is loaded once, and each question is put to a fork of it."""

import inspect
import json
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import salt.config
import salt.minion
import salt.state
import salt.states.file
import salt.utils.data

TIME_LIMIT_SECONDS = 120
MANAGED_PARAMETERS = set(inspect.signature(salt.states.file.managed).parameters)


def as_json(value: object) -> str:
    return json.dumps(value, default=lambda odd: odd.decode(errors="replace") if isinstance(odd, bytes) else str(odd))


def in_fork(question: Callable[[], object]) -> Any:
    """Templates change pillar and grains in place, which the next question must not see. An error comes as text."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(TIME_LIMIT_SECONDS)
        try:
            answer = as_json(question())
        except Exception as error:  # noqa: BLE001 (whatever Salt raises is its answer)
            answer = as_json(f"{type(error).__name__}: {error}")
        with os.fdopen(writer, "w") as pipe:
            pipe.write(answer)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return json.loads(answer) if answer else "Salt did not answer in time"


class Salt:
    def __init__(self, states: list[Path], pillar: list[Path], minion_id: str, extra: dict[str, Any], scratch: Path):
        settings = {
            "id": minion_id,
            "root_dir": str(scratch / "root"),
            "file_client": "local",
            "file_roots": {"base": [str(root.resolve()) for root in states]},
            "pillar_roots": {"base": [str(root.resolve()) for root in pillar]},
            "enable_fqdns_grains": False,
            "pillar_safe_render_error": False,
            **extra,
        }
        (scratch / "minion").write_text(json.dumps(settings))
        options = salt.config.minion_config(str(scratch / "minion"))
        options["__cli"] = "salt-minion"
        self.minion = salt.minion.SMinion(options)
        self.highstate = salt.state.HighState(self.minion.opts, initial_pillar=self.minion.opts["pillar"])
        # Salt imports a module when it is first used. Here that happens once, not in every fork.
        for module in [
            "cmd",
            "config",
            "cp",
            "defaults",
            "file",
            "grains",
            "log",
            "pillar",
            "pkg",
            "service",
            "slsutil",
            "user",
        ]:
            _ = f"{module}.get" in self.highstate.state.functions, f"{module}.mod_watch" in self.highstate.state.states

    @property
    def grains(self) -> dict[str, Any]:
        return dict(self.minion.opts["grains"])

    def answer(self, function: str, *arguments: str) -> Any:
        if function == "state.show_low_sls":
            return in_fork(lambda: self.low_states(arguments[0]))
        if function == "state.show_templates":
            return in_fork(lambda: self.templates(arguments[0]))
        options = {"unmask": True} if function.startswith("pillar.") else {}
        return in_fork(lambda: self.minion.functions[function](*arguments, **options))

    def low_states(self, sls: str) -> list[Any]:
        """The steps of `state.show_low_sls`, without its second of set-up."""
        if errors := self.minion.opts["pillar"].get("_errors"):
            return [str(error) for error in errors]
        self.highstate.push_active()
        high, errors = self.highstate.render_highstate({"base": [sls]})
        if errors := errors + self.highstate.state.verify_high(high):
            return list(errors)
        chunks, errors = self.highstate.state.compile_high_data(high)
        return list(errors or chunks)

    def templates(self, sls: str) -> dict[str, dict[str, str]]:
        rendered = {}
        for chunk in self.low_states(sls):
            if (chunk["state"], chunk["fun"], chunk.get("template")) == ("file", "managed", "jinja"):
                key = f"file_|-{chunk['__id__']}_|-{chunk['name']}_|-managed"
                try:
                    rendered[key] = {"text": self.render(chunk)}
                except Exception as error:  # noqa: BLE001 (whatever Salt raises is its answer)
                    rendered[key] = {"error": str(error)}
        return rendered

    def render(self, chunk: dict[str, Any]) -> str:
        """What `file.managed` would write, from the functions that it calls. The managed file is never opened."""
        functions = self.highstate.state.functions
        shared = {name: chunk.get(name) for name in ("template", "context", "defaults")} | {"saltenv": "base"}
        if not chunk.get("source"):
            contents = chunk["contents"]
            text = "\n".join(map(str, contents)) if isinstance(contents, list) else str(contents)
            text += "\n" if chunk.get("contents_newline", True) and not text.endswith("\n") else ""
            return str(salt.utils.data.decode(functions["file.apply_template_on_contents"](text, **shared)))
        source, _ = functions["file.source_list"](chunk["source"], "", "base")
        if not source.startswith("salt://"):
            raise ValueError("the source is not in the tree")
        taken = MANAGED_PARAMETERS | salt.state.STATE_INTERNAL_KEYWORDS
        arguments = {name: value for name, value in chunk.items() if name not in taken} | shared
        arguments |= {name: chunk.get(name) for name in ("name", "user", "group", "attrs", "source_hash_name")}
        mode = functions["config.manage_mode"](chunk.get("mode"))
        path, _, error = functions["file.get_managed"](source=source, source_hash="", mode=mode, **arguments)
        if error:
            raise ValueError(error)
        return Path(path).read_bytes().decode()
