"""Run this folder's scripts on the code of another commit."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def unpack(commit, folder):
    """Put the commit's package, and nothing else of it, into a new folder."""
    archive = subprocess.run(["git", "archive", commit, "lightning_latents"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        cause = archive.stderr.decode().strip()
        sys.exit(f"git cannot unpack {commit}: {cause}\nIn a shallow clone, run `git fetch --unshallow` first.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def start(code, cache, module, *arguments, **streams):
    """Start a module of the working tree's tests, with the package that lies in the folder `code`."""
    variables = {"PYTHONPATH": f"{code}{os.pathsep}{ROOT}", "LIGHTNING_LATENTS_CACHE": cache, "OMP_NUM_THREADS": "1"}
    # `-m` looks in the working directory before all else.
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.Popen(command, cwd=code, env=os.environ | variables, **streams)


def check_imported_from(code):
    """An installed copy of the package would make any comparison pass."""
    import lightning_latents

    found = Path(lightning_latents.__file__).resolve().parents[1]
    if found != code.resolve():
        sys.exit(f"lightning_latents was imported from {found}, and not from {code}.")
