"""Token files in an object store are read by their headers and indexes, as on a disk."""

import pytest

from lightning_latents import LatentsWarning
from tests.formats.arrays_support import write
from tests.formats.indexed_support import assert_same, read_all
from tests.formats.test_tokens import TOKENS, blocks, litpkds, megatron


def test_remote_headers_and_indexes_give_the_dtype(server, tmp_path):
    files = {"part_9.bin": litpkds(TOKENS, "uint8")}
    for number in range(6):
        files |= megatron(TOKENS, "uint8", f"part_{number}")
    url = server.upload(write(tmp_path / "tokens", files), "tokens")
    assert_same(read_all(url, block_size=16), blocks(TOKENS, "uint8") * 7)
    assert_same(read_all(f"{url}/part_0.bin", block_size=16), blocks(TOKENS, "uint8"))


def test_a_store_that_refuses_to_look_for_an_index_gets_a_warning(server, proxy, tmp_path):
    url = server.upload(write(tmp_path / "raw", {"a.bin": TOKENS.astype("uint16")}), "raw-tokens")
    proxy.fault = lambda request: "403" if request.key.endswith(".idx") else None
    with pytest.warns(LatentsWarning, match="could not be looked for"):
        assert_same(read_all(f"{url}/a.bin", block_size=16), blocks(TOKENS, "uint16"))
