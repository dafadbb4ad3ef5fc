"""Archives whose members are rows: zip, tar, and a lone `.npz`, safetensors or `.pt` file."""

import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pytest

from lightning_latents import Field, LatentsError
from lightning_latents.formats.arrays import blobs
from lightning_latents.formats.arrays.parsers import zips
from tests.formats.arrays_support import (
    column,
    deflated_npz,
    encode,
    latent,
    numbers,
    opened,
    refused,
    tar_of,
    write,
    write_one,
    zip_of,
)
from tests.formats.indexed_support import assert_same, read_all, read_shuffled


def members(rows, name="{}.npy"):
    return {name.format(i): latent(i) for i in rows}


@pytest.mark.parametrize("root", ["", "imagenet/"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_edm2_zip_gives_arrays_and_labels(compression, root, tmp_path):
    names = {i: f"0000{i // 5}/img-mean-std-{i:08}.npy" for i in reversed(range(12))}
    files = {name: latent(i) for i, name in names.items()}
    files["dataset.json"] = json.dumps({"labels": [[name, 100 + i] for i, name in names.items()]})
    files = {root + name: content for name, content in files.items()} | {"__MACOSX/._a.npy": b"x", "00000/": b""}
    path = write_one(tmp_path, "img512.zip", zip_of(files, compression))
    assert_same(read_shuffled(path), [{"img512": latent(i), "label": 100 + i} for i in range(12)])


def test_labels_may_be_vectors(tmp_path):
    labels = json.dumps({"labels": [[f"{i}.npy", [i, 0.5]] for i in range(3)]})
    path = write_one(tmp_path, "a.zip", members(range(3)) | {"dataset.json": labels})
    assert column(path, "label") == [[0, 0.5], [1, 0.5], [2, 0.5]]


def test_labels_that_are_names_are_not_called_damage(tmp_path):
    path = write_one(tmp_path, "a.zip", members([0]) | {"dataset.json": '{"labels": [["0.npy", "cat"]]}'})
    refused(path, r"'dataset\.json' in .*a\.zip gives labels that are not all numbers")


@pytest.mark.parametrize("labels", ["{", '[["0.npy", 1], ["0.npy", 2]]', "[[1, 2]]", '[["0.npy"]]'])
def test_a_bad_dataset_json_is_named(labels, tmp_path):
    path = write_one(tmp_path, "a.zip", members([0]) | {"dataset.json": f'{{"labels": {labels}}}'})
    refused(path, r"'dataset\.json' in .*a\.zip is not a valid")


def captioned(rows, **more):
    roles = [{"latent.npy": latent(i), "txt": f"é{i}", "cls": str(i), "json": json.dumps([i])} | more for i in rows]
    return {f"{i:05}.{role}": content for i, row in zip(rows, roles, strict=True) for role, content in row.items()}


def test_captions_beside_a_dotted_name_in_zips_get_the_fields_that_read_them(tmp_path):
    folder = write(tmp_path / "data", {"0.zip": captioned([0, 1]), "1.zip": captioned([2])})
    dataset, (warning,) = opened(folder)
    assert_same(dataset[2], {"data": latent(2)})
    assert column(folder, "_key") == ["00000.latent", "00001.latent", "00002.latent"]
    fields = ["data", "cls", "json", "txt"]
    assert f"fields={fields}" in warning
    dataset, warnings = opened(folder, fields=fields)
    assert not warnings
    assert_same(list(dataset), [{"data": latent(i), "cls": i, "json": [i], "txt": f"é{i}"} for i in range(3)])


def test_members_beside_a_dotted_name_do_not_keep_a_zip_from_opening(tmp_path):
    named = write_one(tmp_path, "named.zip", captioned([0, 1], cls="cat"))
    assert column(named, "cls") == ["cat", "cat"]
    taken = write_one(tmp_path, "taken.zip", {"0.vit.npz": {"cls": latent(7)}, "0.cls": "1"})
    assert_same(read_all(taken), [{"cls": latent(7)}])


def test_a_tar_with_no_arrays_gets_the_fields_that_read_it(tmp_path):
    path = write_one(tmp_path, "a.tar", {"0.jpg": b"picture"})
    with pytest.raises(LatentsError, match="fields=") as caught:
        read_all(path)
    assert "'jpg'" in str(caught.value) and "pickle" not in str(caught.value)
    assert column(path, "jpg") == [b"picture"]


def test_class_folders_in_a_zip_are_labels(tmp_path):
    path = write_one(tmp_path, "a.zip", members([0], "all\\cat\\{}.npy") | members([1, 2], "all\\dög\\{}.npy"))
    assert (column(path, "_folder"), column(path, "_folder_index")) == (["cat", "dög", "dög"], [0, 1, 1])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_of_any_size_give_the_bytes_that_zipfile_wrote(method):
    noise = np.random.default_rng(0).bytes(2**16)
    sizes = [0, 1, 4095, 4096, 4097, 36_864, 2**22 + 1]
    contents = {f"zeros {size}": bytes(size) for size in sizes}
    contents |= {f"noise {size}": (noise * 65)[:size] for size in sizes}
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method, compresslevel=1) as written:
        for name, content in contents.items():
            written.writestr(name, content)
    archive = zips.Archive(blobs.Memory("a.zip", stream.getvalue()))
    assert list(archive.members) == list(contents)
    for name, content in contents.items():
        assert b"".join(blobs.pieces_of(archive.open(name))) == content
        archive.compare_crc(name)
        archive.members[name] = archive.members[name]._replace(crc=1)
        with pytest.raises(LatentsError, match="is damaged"):
            archive.compare_crc(name)


def test_zip64_and_a_comment_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.comment = b"c" * 999
        for name, array in members(range(12)).items():
            archive.writestr(name, encode(name, array))
    assert b"PK\6\6" in (tmp_path / "a.zip").read_bytes()
    assert numbers(tmp_path / "a.zip") == list(range(12))


@pytest.mark.parametrize("format", ["npz", "deflated", "safetensors", "pt"])
def test_the_arrays_of_a_lone_file_are_rows_in_natural_order(format, tmp_path):
    arrays = {f"item_{i}": latent(i, (1 + i % 3, 2)) for i in reversed(range(12))}
    name, content = ("clouds.npz", deflated_npz(arrays)) if format == "deflated" else (f"clouds.{format}", arrays)
    path = write_one(tmp_path, name, content)
    assert_same(read_shuffled(path), [{"clouds": arrays[f"item_{i}"]} for i in range(12)])
    assert numbers(path, rows=["item_10", "item_2"]) == [2, 10]


@pytest.mark.parametrize("extension", ["tar", "tgz", "TAR.GZ"])
def test_webdataset_shards_keep_their_stored_order(extension, tmp_path):
    def sample(i):
        files = {"latent.npy": latent(i).astype(">f4" if i % 2 else "<f4"), "t5.npz": deflated_npz({"mask": latent(i)})}
        files |= {
            "cls": str(i),
            "txt": f"é{i}",
            "json": json.dumps({"h": i}),
            "jpg": b"x",
            "pkl": pickle.dumps({"i": i}),
        }
        return {f"./{'long' * 30}/{i}.{role}": content for role, content in files.items()}

    shards = {2: [5, 3], 3: [], 10: [4, 0, 1]}
    for number, rows in shards.items():
        write_one(tmp_path, f"{number}.{extension}", {k: v for i in rows for k, v in sample(i).items()})
    order = [5, 3, 4, 0, 1]
    expected = [{"latent": latent(i), "t5.mask": latent(i), "cls": i, "txt": f"é{i}", "json": {"h": i}} for i in order]
    assert_same(read_shuffled(tmp_path), expected)
    assert column(tmp_path, "pkl", allow_pickle=True) == [{"i": i} for i in order]
    refused(tmp_path, "allow_pickle", fields=["pkl"])


def test_keys_that_repeat_between_archives_start_with_the_archives_name(tmp_path):
    write(tmp_path, {"a.tar": {"0.npy": latent(0)}, "b.tar": {"0.npy": latent(1)}})
    assert numbers(tmp_path, rows=["b/0"]) == [1]


def test_a_hard_link_in_a_tar_is_read_and_a_symbolic_one_refused(tmp_path):
    def with_link(kind):
        stream, link = io.BytesIO(tar_of(members([7]))), tarfile.TarInfo("8.npy")
        link.type, link.linkname = kind, "7.npy"
        with tarfile.open(fileobj=stream, mode="a") as archive:
            archive.addfile(link)
        return write_one(tmp_path, f"{kind.decode()}.tar", stream.getvalue())

    assert numbers(with_link(tarfile.LNKTYPE)) == [7, 7]
    refused(with_link(tarfile.SYMTYPE), "--dereference")


def test_a_member_that_some_rows_lack_is_filtered(tmp_path):
    write(tmp_path, {"0.tar": members([0, 1]) | {"1.text.npy": latent(9)}, "1.tar": members([2])})
    refused(tmp_path, r"""Only 1 of the 3 rows.*'text': it is absent.*where="size\(text\) > 0""")
    refused(tmp_path, "absent", fields=["text"])
    assert numbers(tmp_path, fields=["npy"]) == [0, 1, 2]
    assert numbers(tmp_path, fields=["text"], where="size(text) > 0") == [9]
    refused(tmp_path, "'0' in .*0.tar", fields={"text": Field(pad="longest")})


def test_a_row_of_another_dtype_is_named_and_can_be_left_out(tmp_path):
    path = write_one(tmp_path, "a.tar", members(range(3)) | {"1.npy": latent(1, dtype="int32")})
    refused(path, r"'1' in .*a\.tar\) is not float32")
    assert numbers(path, exclude=["1"]) == [0, 2]
    write_one(tmp_path, "b.tar", {"5.npy": latent(5, dtype="float16")})
    refused(tmp_path, r"float16 in .*b\.tar, but float32 in .*a\.tar")


def test_an_archive_is_scanned_once_until_it_changes(tmp_path, monkeypatch):
    path = write_one(tmp_path, "a.tar", members([0]))
    assert numbers(path) == [0]
    with monkeypatch.context() as patched:
        patched.delattr(tarfile, "TarFile")
        assert numbers(path) == [0]
    assert numbers(write_one(tmp_path, "a.tar", members(range(30)))) == list(range(30))


def test_a_stored_archive_is_not_copied_to_the_cache(tmp_path):
    path = write_one(tmp_path, "a.zip", {f"{i}.npy": np.zeros(10_000) for i in range(9)})
    assert len(read_all(path, cache_dir=tmp_path / "cache")) == 9
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) < 4096


def test_a_member_beyond_the_limit_is_not_inflated_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "LARGEST_ROW_FILE", 10_000)
    path = write_one(tmp_path, "a.zip", zip_of({"0.npy": np.zeros(10_000)}, zipfile.ZIP_DEFLATED))
    refused(path, "the limit is 10,000")


TAR, ZIP = tar_of(members(range(3))), zip_of(members(range(3)))
DEFLATED = zip_of(members(range(3)), zipfile.ZIP_DEFLATED)
DIRECTORY = DEFLATED.index(b"PK\1\2")
BAD = {
    "cut.zip": (ZIP[:-30], "truncated"),
    "bzip2.zip": (zip_of(members(range(3)), zipfile.ZIP_BZIP2), "another method than deflate"),
    "twice.zip": (ZIP.replace(b"1.npy", b"0.npy"), "'0.npy' twice"),
    "moved.zip": (ZIP.replace(b"1.npy", b"7.npy", 1), "'1.npy' is not at byte"),
    "checksum.zip": (DEFLATED[: DIRECTORY + 16] + bytes(4) + DEFLATED[DIRECTORY + 20 :], "checksum"),
    "claims.zip": (DEFLATED[: DIRECTORY + 24] + b"\0\0\0\xf0" + DEFLATED[DIRECTORY + 28 :], "claims to hold"),
    "images.zip": (zip_of({"0.png": b"x"}), "no member that is a file of arrays"),
    "cut_member.tar": (TAR[:1600], "truncated|unexpected end"),
    "cut_between.tar": (TAR[:2048], "proper end"),
    "header.tar": (TAR[:1024] + b"x" + TAR[1025:], "proper end"),
    "joined.tar": (TAR + TAR, "several archives that were joined"),
    "cut.tgz": (tar_of(members(range(3)), "w:gz")[:-20], "not a valid gzip"),
    "gzipped.tar": (tar_of(members(range(3)), "w:gz"), r"\.tar\.gz"),
    "class.tar": (tar_of({"0.cls": "cat"}), "no whole number"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_is_named_with_its_fault(name, tmp_path):
    refused(write_one(tmp_path, name, BAD[name][0]), f"{name}.*({BAD[name][1]})")
