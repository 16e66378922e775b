"""Compiles a Salt tree with real Salt and with fleetd, and shows where the ordered states differ.

Nothing is applied, but templates can run commands. Compare a tree that you do not trust as an unprivileged user with no
network.
"""

import argparse
import difflib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

TIME_LIMIT_SECONDS = 300


def ask(command: list[str]) -> object:
    """The one machine's answer, or what was said instead."""
    ran = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT_SECONDS, check=False)
    try:
        return json.loads(ran.stdout)["local"]
    except (ValueError, KeyError):
        return ran.stdout + ran.stderr


def is_compiled(answer: object) -> bool:
    """Both programs give a list of text, or text, for an error."""
    return isinstance(answer, dict) or (isinstance(answer, list) and all(isinstance(item, dict) for item in answer))


def lines(answer: object) -> list[str]:
    # Salt's fractional orders carry floating-point noise.
    rounded = json.loads(json.dumps(answer), parse_float=lambda text: round(float(text), 6))
    return json.dumps(rounded, indent=1, sort_keys=True).splitlines()


class Pair:
    """Salt and fleetd, set up with one tree, one pillar and the same grains."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        pillar: Path = arguments.pillar or scratch / "pillar"
        if not pillar.is_dir():
            single, pillar = pillar, scratch / "pillar"
            pillar.mkdir()
            (pillar / "top.sls").write_text("base: {'*': [given]}")
            (pillar / "given.sls").write_bytes(single.read_bytes() if arguments.pillar else b"")
        settings = {
            "id": arguments.id,
            "root_dir": str(scratch / "root"),
            "file_client": "local",
            "file_roots": {"base": [str(arguments.states.resolve())]},
            "pillar_roots": {"base": [str(pillar.resolve())]},
            "enable_fqdns_grains": False,
            "log_level": "quiet",
        }
        (scratch / "minion").write_text(json.dumps(settings))
        self.salt = [sys.executable, "-c", "import salt.scripts; salt.scripts.salt_call()"]
        self.salt += ["--local", "--config-dir", str(scratch), "--out=json"]
        grains = scratch / "grains.json"
        grains.write_text(json.dumps(ask([*self.salt, "grains.items"])))
        self.fleetd = [arguments.fleetd, "call", "--local", "--out=json", "--id", arguments.id, "--grains", str(grains)]
        self.fleetd += ["--file-root", str(arguments.states), "--pillar-root", str(pillar)]

    def compare(self, call: list[str]) -> str:
        expected, actual = ask(self.salt + call), ask(self.fleetd + call)
        if not is_compiled(expected):
            verdict, detail = "refused by Salt", [str(expected)]
        elif not is_compiled(actual):
            verdict, detail = "refused by fleetd", [str(actual)]
        else:
            detail = list(difflib.unified_diff(lines(expected), lines(actual), "salt", "fleetd", lineterm=""))
            verdict = "DIFFERENT" if detail else "same"
        print(f"{verdict}: {' '.join(call)}", *(f"    {line[:300]}" for line in detail[:200]), sep="\n", flush=True)
        return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("states", type=Path, help="the state tree")
    parser.add_argument("sls", nargs="*", help="SLS names; without any, the highstate is compared")
    parser.add_argument("--pillar", type=Path, help="a pillar tree, or one file for every machine")
    parser.add_argument("--id", default="vm1.example.test")
    parser.add_argument("--fleetd", default="fleetd", help="the program to run")
    arguments = parser.parse_args()
    calls = [["state.show_low_sls", name] for name in arguments.sls] or [["state.show_top"], ["state.show_lowstate"]]
    with tempfile.TemporaryDirectory() as scratch:
        pair = Pair(arguments, Path(scratch))
        verdicts = Counter(pair.compare(call) for call in calls)
    print(f"{verdicts['same']} passed, {len(calls) - verdicts['same']} failed")
    return int(verdicts["same"] < len(calls))


if __name__ == "__main__":
    sys.exit(main())
