import pytest

from lightning_latents.storage.files.atomic import atomic_write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize(("overwrite", "content"), [(True, b"slow"), (False, b"the quick one")])
def test_two_writers_of_one_file_do_not_mix(tmp_path, overwrite, content):
    path = tmp_path / "file"
    with atomic_write(path, overwrite=overwrite) as slow:
        slow.write(b"slow")
        slow.flush()
        assert not path.exists()
        with atomic_write(path, overwrite=overwrite) as quick:
            quick.write(b"the quick one")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": content}
