"""Short texts are decoded many at a time. That must not change any of them."""

import numpy as np
import pytest

from lightning_latents import LatentDataset, LatentLoader, LatentsError
from tests.formats.indexed_support import write_mds


def read(folder, values):
    write_mds(folder / "data", {"text": ("str", None)}, [[[value] for value in values]])
    loader = LatentLoader(LatentDataset(folder / "data"), batch_size=len(values), mode="eval")
    return next(iter(loader))["text"]


@pytest.mark.parametrize(
    "texts",
    [
        [""],
        ["", "", "a", ""],
        ["x" * size for size in range(130)],
        ["é猫🙂", "\ufeffa\r\n"],
        ["a\0b", "\0", ""],
        ["é" * 999],
    ],
)
def test_texts_come_back_as_they_were_stored(tmp_path, texts):
    assert read(tmp_path, [text.encode() for text in texts]) == texts


def test_the_halves_of_a_character_in_two_rows_are_an_error(tmp_path):
    with pytest.raises(LatentsError, match=r"'text' of row 1 .* cannot be decoded"):
        read(tmp_path, [b"fine", b"caf\xc3", b"\xa9"])


@pytest.mark.parametrize("bad", [None, 37])
@pytest.mark.parametrize("longest", [20, 170, 900])
def test_a_mixtures_texts_and_the_small_fields_beside_them_stay_with_their_rows(tmp_path, longest, bad):
    """Later chunks copy what lies near a row's start along with its sizes, so this reads several epochs."""
    texts = [(("é\0" if row == 50 else "éx") * longest)[: row * 37 % longest] for row in range(80)]
    rows = [
        [np.int64(row).tobytes(), b"\xff" if row == bad else text.encode(), np.int64(-row).tobytes(), bytes(1000)]
        for row, text in enumerate(texts)
    ]
    columns = {"id": ("int", 8), "text": ("str", None), "minus": ("int", 8), "rest": ("bytes", None)}
    paths = [write_mds(tmp_path / name, columns, [part]) for name, part in (("a", rows[:30]), ("b", rows[30:]))]
    loader = LatentLoader(LatentDataset(paths), batch_size=4)
    if bad:
        with pytest.raises(LatentsError, match=r"'text' of row 7 of source 'b'.* cannot be decoded"):
            list(loader)
        return
    for batch in (batch for _ in range(3) for batch in loader):
        assert batch["text"] == [texts[row] for row in batch["id"].tolist()]
        assert (batch["minus"] == -batch["id"]).all()
