"""What the tools' `--plot` has in common. Matplotlib is an extra, so it is imported late."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_latents.errors import LatentsError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuse a bad `--plot` before the work, which may take hours."""
    if find_spec("matplotlib") is None:
        raise LatentsError("--plot needs Matplotlib. Install it with: pip install matplotlib")
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir():
        raise LatentsError(f"--plot takes a {', '.join(_SUFFIXES)} file in a folder that exists, not {str(path)!r}.")


def save_plot(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise LatentsError(f"Cannot write {path}: {error.strerror}. Choose another file with --plot.") from error
