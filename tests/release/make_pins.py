"""Pin a release: store small datasets, the states and batches that its code makes of them, and its interface.

    python -m tests.release.make_pins COMMIT

The commit is unpacked and run in a process of its own. Its pins go into a new folder beside this file.
"""

import argparse
import json
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path

from tests.release.checkouts import check_imported_from, start, unpack
from tests.release.interface import describe_interface

HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release's short hash, which names the folder")
    parser.add_argument("--code", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    folder = HERE / args.commit
    if folder.exists():
        parser.error(f"{folder} exists, and pins are never made again. Name a newer release.")
    if args.code:
        check_imported_from(args.code)
        write_pins(folder)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        code = unpack(args.commit, Path(scratch, "release"))
        return start(code, Path(scratch, "cache"), "tests.release.make_pins", args.commit, "--code", code).wait()


def write_pins(folder):
    from tests.release.configs import HISTORIES, all_configs

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    write_data(folder / "data")
    cases = {name: pin(folder / "data", config, [config]) for name, config in all_configs().items()}
    cases |= {name: pin(folder / "data", config, earlier) for name, (config, earlier) in HISTORIES.items()}
    lines = [json.dumps({"name": name} | case) + "\n" for name, case in cases.items()]
    (folder / "cases.jsonl").write_text("".join(lines))
    write_interface(folder)


def write_interface(folder):
    text = json.dumps(describe_interface(), indent=1)
    short_text = re.sub(r"\[[^][{}]*\]", lambda found: json.dumps(json.loads(found[0])), text)  # a parameter on a line
    (folder / "interface.json").write_text(short_text + "\n")


def write_data(data):
    import numpy as np

    from tests.release.datasets import place, write_all
    from tests.release.newer_datasets import write_newer
    from tests.release.spellings import write_spellings

    write_all(data, count=12)
    write_spellings(data / "tables")
    np.save(data / "other.npy", np.arange(80, dtype=np.float16).reshape(20, 2, 2))
    (data / "side/heights.csv").write_text("height\n" + "128\n" * 5 + "256\n" * 7)
    # Long lists of rows are kept otherwise than short ones, and only a part of much data is in its fingerprint.
    np.save(data / "long.npy", np.arange(20_000, dtype=np.int16))
    np.savez(data / "long_buckets.npz", id=np.arange(5000, dtype=np.int16), bucket=np.arange(5000, dtype=np.uint8) % 3)
    for number in range(40):
        np.save(place(data / f"many_shards/x_{number}.npy"), np.arange(2 * number, 2 * number + 2))
    write_newer(data)


def pin(data, config, saved_by):
    """One case. Its state is saved after a step with each of the configs `saved_by`."""
    from tests.release.running import Run, summary

    state = None
    for earlier in saved_by:
        state = Run(earlier, data).state_after(1, state)
    run = Run(config, data)
    fresh = run.batches()
    resumed = run.batches(state)
    assert saved_by != [config] or summary(resumed) == summary(fresh[1:]), config
    return {
        "config": config,
        "fresh": summary(fresh),
        "evaluation": summary(run.evaluation()),
        "state": state,
        "resumed": summary(resumed),
        "resumed_on_2_ranks": summary(run.batches(state, world_size=2)),
    }


if __name__ == "__main__":
    sys.exit(main())
