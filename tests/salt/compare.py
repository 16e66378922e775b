"""Compiles a Salt tree with real Salt and with fleetd, and shows where the ordered states or rendered files differ.

Nothing is applied, but templates can run commands. Compare a tree that you do not trust as an unprivileged user with no
network.
"""

import argparse
import difflib
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Any

import yaml

from reference import TIME_LIMIT_SECONDS, Salt, as_json

WHOLE_MACHINE = ["pillar.items", "state.show_top", "state.show_highstate", "state.show_lowstate"]


class Verdict(StrEnum):
    SAME = "same"
    BY_CHANCE = "same but for the clock or chance"
    BOTH_REFUSE = "refused by both"
    SALT_REFUSES = "refused by Salt alone"
    PYTHON = "needs Python"
    FLEETD_REFUSES = "refused by fleetd alone"
    DIFFERENT = "DIFFERENT"


Finding = tuple[Verdict, list[str]]


def is_compiled(answer: object) -> bool:
    """Both programs give text, or a list of text, for an error."""
    if isinstance(answer, dict):
        return "_errors" not in answer
    return isinstance(answer, list) and all(isinstance(item, dict) for item in answer)


def lines(answer: object) -> list[str]:
    # Salt's fractional orders carry floating-point noise.
    rounded = json.loads(json.dumps(answer), parse_float=lambda text: round(float(text), 6))
    return json.dumps(rounded, indent=1, sort_keys=True).splitlines()


def differences(expected: list[str], actual: list[str]) -> Finding:
    diff = list(difflib.unified_diff(expected, actual, "salt", "fleetd", lineterm="", n=1))
    return Verdict.DIFFERENT if diff else Verdict.SAME, diff


def differs_only_by_chance(expected: Any, first: Any, second: Any) -> bool:
    """Whether fleetd differs from Salt only on lines where it also differs from itself."""
    salt, once, again = (
        [part for line in lines(each) for part in line.split("\\n")] for each in (expected, first, second)
    )
    return len(salt) == len(once) == len(again) and all(a == b or b != c for a, b, c in zip(salt, once, again))


def judge(expected: Any, actual: Any) -> Finding:
    if not is_compiled(expected):
        return Verdict.SALT_REFUSES if is_compiled(actual) else Verdict.BOTH_REFUSE, [str(expected)]
    if not is_compiled(actual):
        return Verdict.PYTHON if "does not run Python" in str(actual) else Verdict.FLEETD_REFUSES, [str(actual)]
    return differences(lines(expected), lines(actual))


def judge_template(expected: dict[str, str], actual: dict[str, str]) -> Finding:
    if "text" in expected and "text" in actual:
        return differences(expected["text"].split("\n"), actual["text"].split("\n"))
    return judge(expected.get("error", {}), actual.get("error", {}))


def pillar_roots(given: list[Path], scratch: Path) -> list[Path]:
    """One file stands for a tree that gives it to every machine."""
    if given and given[0].is_dir():
        return given
    root = scratch / "pillar"
    root.mkdir()
    (root / "top.sls").write_text("base: {'*': [given]}")
    (root / "given.sls").write_bytes(given[0].read_bytes() if given else b"")
    return [root]


def sls_names(roots: list[Path]) -> list[str]:
    paths = [path.relative_to(root).with_suffix("") for root in roots for path in root.rglob("*.sls")]
    nameable = [path for path in paths if "." not in str(path) and str(path) not in ("top", "init")]
    return sorted({".".join(path.parts).removesuffix(".init") for path in nameable})


class Comparison:
    """Salt and fleetd, set up with one tree, one pillar and the same grains."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        pillar = pillar_roots(arguments.pillar, scratch)
        settings = yaml.safe_load(arguments.salt_config.read_text()) if arguments.salt_config else {}
        self.salt = Salt(arguments.states, pillar, arguments.id, settings, scratch)
        grains = scratch / "grains.json"
        grains.write_text(as_json(self.salt.grains))
        self.fleetd = [arguments.fleetd, "call", "--local", "--out=json", "--id", arguments.id, f"--grains={grains}"]
        self.fleetd += [f"--file-root={root}" for root in arguments.states]
        self.fleetd += [f"--pillar-root={root}" for root in pillar]
        self.fleetd += ["-C", str(arguments.fleet)] if arguments.fleet else []
        self.verdicts: dict[str, Counter[Verdict]] = {"calls": Counter(), "templates": Counter()}

    def ask_fleetd(self, *call: str) -> Any:
        ran = subprocess.run(
            [*self.fleetd, *call], capture_output=True, text=True, timeout=TIME_LIMIT_SECONDS, check=False
        )
        return json.loads(ran.stdout)["local"] if ran.stdout else ran.stderr

    def ask_fleetd_a_second_later(self, *call: str) -> Any:
        time.sleep(1)
        return self.ask_fleetd(*call)

    def report(self, kind: str, subject: str, verdict: Verdict, detail: list[str]) -> None:
        self.verdicts[kind][verdict] += 1
        print(f"{verdict}: {subject}", *(f"    {line[:400]}" for line in detail[:100]), sep="\n", flush=True)

    def call(self, *call: str) -> Any:
        """Returns Salt's answer if fleetd's is the same."""
        expected, actual = self.salt.answer(*call), self.ask_fleetd(*call)
        verdict, detail = judge(expected, actual)
        if verdict == Verdict.DIFFERENT and differs_only_by_chance(
            expected, actual, self.ask_fleetd_a_second_later(*call)
        ):
            verdict = Verdict.BY_CHANCE
        self.report("calls", " ".join(call), verdict, detail)
        return expected if verdict in (Verdict.SAME, Verdict.BY_CHANCE) else None

    def sls(self, name: str) -> None:
        if not any(chunk.get("template") for chunk in self.call("state.show_low_sls", name) or []):
            return
        call = ("state.show_templates", name)
        expected, actual, again = self.salt.answer(*call), self.ask_fleetd(*call), None
        for key, template in expected.items():
            ours = actual.get(key, {"error": "not rendered"}) if is_compiled(actual) else {"error": str(actual)}
            verdict, detail = judge_template(template, ours)
            if verdict == Verdict.DIFFERENT:
                again = again or self.ask_fleetd_a_second_later(*call)
                verdict = Verdict.BY_CHANCE if differs_only_by_chance(template, ours, again[key]) else verdict
            self.report("templates", f"{name} {key}", verdict, detail)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sls", nargs="*", help="SLS names [default: every SLS file]")
    parser.add_argument("--states", type=Path, action="append", required=True, help="a state tree; may be repeated")
    parser.add_argument("--pillar", type=Path, action="append", default=[], help="a pillar tree, or one pillar file")
    parser.add_argument("--id", default="vm1.example.test")
    parser.add_argument("--highstate", action="store_true", help="also compare the pillar, top file and highstate")
    parser.add_argument("--high-data", action="store_true", help="also compare state.show_sls")
    parser.add_argument("--salt-config", type=Path, help="more of Salt's minion settings, such as grains or nodegroups")
    parser.add_argument("--fleet", type=Path, help="a fleet directory with fleetd's side of those settings")
    parser.add_argument("--expect", type=Verdict, choices=list(Verdict), help="fail on any other verdict")
    parser.add_argument("--fleetd", default="fleetd", help="the program to run")
    arguments = parser.parse_args()
    logging.captureWarnings(True)
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        comparison = Comparison(arguments, Path(scratch))
        for function in WHOLE_MACHINE if arguments.highstate else []:
            comparison.call(function)
        for name in arguments.sls or sls_names(arguments.states):
            comparison.sls(name)
            if arguments.high_data:
                comparison.call("state.show_sls", name)
    for kind, verdicts in comparison.verdicts.items():
        print(f"{kind}:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()) or "none")
    seen = {verdict for verdicts in comparison.verdicts.values() for verdict in verdicts}
    is_failure = seen != {arguments.expect} if arguments.expect else seen & {Verdict.FLEETD_REFUSES, Verdict.DIFFERENT}
    return int(bool(is_failure))


if __name__ == "__main__":
    sys.exit(main())
