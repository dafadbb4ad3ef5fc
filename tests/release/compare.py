"""Run seeded random configs on a release and on the working tree, and compare their batches and resumes.

    python -m tests.release.compare [--seed 0] [--count 60] [--release COMMIT]

The release writes the datasets, and saves a state for each config. The working tree must give the same training and
evaluation batches, and must resume both from the release's state and from its own as the release does.
"""

import argparse
import json
import logging
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from textwrap import shorten

from tests.release.checkouts import ROOT, check_imported_from, start, unpack
from tests.release.random_configs import LONG_ROWS, SIZES, draw_trial

RELEASE = "839d40b"
_SHOWN_TRIALS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="decides the configs (default: 0)")
    parser.add_argument("--count", type=int, default=60, help="the number of configs (default: 60)")
    parser.add_argument("--release", default=RELEASE, help=f"the commit to compare with (default: {RELEASE})")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.side:
        return run_both_sides(args)

    side, code, scratch = args.side
    check_imported_from(Path(code))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    trials = [draw_trial(random.Random(f"{args.seed} {number}")) for number in range(args.count)]
    run_side = record_release if side == "release" else check_tree
    return run_side(trials, Path(scratch))


def run_both_sides(args):
    """The release's results flow through a pipe to the working tree, so that both work at once."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def start_side(side, code, **streams):
            arguments = [f"--seed={args.seed}", f"--count={args.count}", "--side", side, code, scratch]
            return start(code, scratch / f"{side}-cache", "tests.release.compare", *arguments, **streams)

        release = start_side("release", unpack(args.release, scratch / "code"), stdout=subprocess.PIPE)
        tree = start_side("tree", ROOT, stdin=release.stdout)
        release.stdout.close()
        statuses = [tree.wait(), release.wait()]
    return int(any(statuses))


def record_release(trials, scratch):
    from tests.release.datasets import write_all, write_long

    for size, dimensions in SIZES.items():
        write_all(scratch / size, *dimensions)
        write_long(scratch / size, LONG_ROWS[size])
    for trial in trials:
        print(json.dumps(run_trial(trial, scratch)), flush=True)
    return 0


def check_tree(trials, scratch):
    """Print what differs, and return the exit status. A config that the release refuses promises nothing."""
    compared = 0
    failed = 0
    for number, trial in enumerate(trials):
        line = sys.stdin.readline()
        if not line:
            sys.exit(f"The release's process ended before config {number}.")
        released = json.loads(line)
        if "error" in released:
            continue
        compared += 1
        found = list(differences(released, run_trial(trial, scratch, released["state"])))
        failed += bool(found)
        if found and failed <= _SHOWN_TRIALS:
            print(f"Config {number}: {json.dumps(trial)}", *found, sep="\n  ", end="\n\n")
    print(f"{failed} of {compared} configs differ. The release refused {len(trials) - compared} more.")
    if 2 * compared <= len(trials):
        sys.exit("Too few configs ran on the release for this to show anything.")
    return int(failed > 0)


def run_trial(trial, scratch, released_state=None):
    """This side's state and its batches, or else its error."""
    from lightning_latents import LatentsError
    from tests.release.running import Run, summary

    run = Run(trial["config"], scratch / trial["size"])
    resumed = Run(trial["config"] | trial["resumed_with"], run.data)
    try:
        state = run.state_after(trial["cut"], **trial["saved_on"])
        batches = {
            "training": summary(run.batches(**trial["saved_on"])),
            "evaluation": summary(run.evaluation(trial["saved_on"]["world_size"])),
            "resume from its own state": summary(resumed.batches(state, **trial["resumed_on"])),
        }
        if released_state is None:
            from_release = batches["resume from its own state"]
        else:
            from_release = summary(resumed.batches(released_state, **trial["resumed_on"]))
        batches["resume from the release's state"] = from_release
    except LatentsError as error:
        return {"error": str(error)}
    return {"state": state, "batches": batches}


def differences(released, tree):
    if "error" in tree:
        yield f"The working tree refuses it: {tree['error']}"
        return
    for part, then in released["batches"].items():
        now = tree["batches"][part]
        if now["rows"] != then["rows"]:
            yield f"{part}: {_first_other_batch(then['rows'].split(' | '), now['rows'].split(' | '))}"
        elif now["fields"] != then["fields"]:
            names = sorted({name for name, _ in then["fields"].items() ^ now["fields"].items()})
            yield f"{part}: the same rows have other values in {', '.join(names)}"


def _first_other_batch(then, now):
    for number, (rows_then, rows_now) in enumerate(zip(then, now, strict=False)):
        if rows_then != rows_now:
            return f"batch {number} had the rows [{shorten(rows_then, 100)}], and now has [{shorten(rows_now, 100)}]"
    return f"there were {len(then)} batches, and now there are {len(now)}"


if __name__ == "__main__":
    sys.exit(main())
