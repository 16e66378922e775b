"""Times `state.show_low_sls` from start to exit, in `salt-call --local` and in `fleetd call --local`.

It prints the median seconds of each, and their ratio. Give it a release build, and an otherwise idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from compare import pillar_roots
from reference import TIME_LIMIT_SECONDS

RUNS = 3


def median_seconds(command: list[str]) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True, timeout=TIME_LIMIT_SECONDS)
        return time.perf_counter() - started

    once()
    return statistics.median(once() for _ in range(RUNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sls")
    parser.add_argument("--states", type=Path, required=True)
    parser.add_argument("--pillar", type=Path, action="append", default=[])
    parser.add_argument("--id", default="vm1.example.test")
    parser.add_argument("--fleetd", default="fleetd", help="the program to run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "minion").write_text(json.dumps({"root_dir": scratch, "enable_fqdns_grains": False}))
        pillar = pillar_roots(arguments.pillar, Path(scratch))[0]
        call = ["--local", "--out=json", f"--id={arguments.id}", f"--file-root={arguments.states.resolve()}"]
        call += [f"--pillar-root={pillar.resolve()}", "state.show_low_sls", arguments.sls]
        salt = median_seconds([str(Path(sys.executable).with_name("salt-call")), f"--config-dir={scratch}", *call])
        fleetd = median_seconds([arguments.fleetd, "call", *call])
    print(f"{salt:.3f} {fleetd:.4f} {salt / fleetd:.0f}")


if __name__ == "__main__":
    main()
