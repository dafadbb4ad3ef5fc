"""What a user meets before the first batch: the platform, and the releases that `make` installs."""

import re
import runpy
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lightning_latents
from tests.support.commands import ROOT


def test_windows_is_told_why_and_what_to_use(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match=r"does not run on Windows.*WSL 2"):
        runpy.run_path(lightning_latents.__file__)


def test_the_constraints_hold_every_dependency_but_torch():
    pinned = set(re.findall(r"^([\w-]+)==", (ROOT / "constraints/main.txt").read_text(), re.MULTILINE))
    needed = {canonicalize_name(Requirement(line).name) for line in requires("lightning-latents")}
    assert needed - pinned - {"lightning-latents"} == {"torch"}
