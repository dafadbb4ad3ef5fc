"""Write one set of known rows in every format, with the real writers."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

from lightning_latents import LatentWriter

CLASSES = ["cat", "dog", "owl"]


def known_rows(count, width):
    """`latent` has the shape `(2, width)`, and all of its values are exact in 16 bits."""
    ids = np.arange(count)
    ramp = (7 * ids[:, None] + np.arange(2 * width)) % 251
    latent = ((ramp - 125) / 8).reshape(count, 2, width).astype(np.float16)
    return {"id": ids, "latent": latent}


def shards_of(rows, count):
    """That many shards, of which the first are the longest."""
    parts = np.array_split(rows["id"], count)
    return [{name: values[part] for name, values in rows.items()} for part in parts]


def key_of(row):
    return f"{CLASSES[row % 3]}/{row:03}"


def caption_of(row):
    return f"café {row}" + "!" * (row % 3)


def write_all(folder, count, width=2, shard_count=3):
    """Each dataset has `count` rows, and a folder or a file of its own."""
    rows = known_rows(count, width)
    shards = shards_of(rows, shard_count)
    write_stacked(folder, rows, shards)
    write_samples(folder, rows)
    write_archives(folder, rows, shards)
    write_columnar(folder, shards)
    write_tokens(folder, count)
    write_ours(folder, rows)
    write_side_files(folder, count)


def write_long(folder, count):
    """Two datasets of many small rows."""
    for number in range(2):
        rows = known_rows(count, width=1)
        rows["group"] = (rows["id"] + number) % 3
        for shard_number, shard in enumerate(shards_of(rows, 5)):
            save_file(tensors(shard), place(folder / f"long_{number}/shard_{shard_number}.safetensors"))


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def tensors(arrays):
    return {name: torch.tensor(values) for name, values in arrays.items()}


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def write_stacked(folder, rows, shards):
    for number, shard in enumerate(shards):
        for name, values in shard.items():
            np.save(place(folder / f"npy_shards/{name}_{number}.npy"), values)
            np.save(place(folder / f"npy_field_folders/{name}/shard_{number}.npy"), values)
        np.savez(place(folder / f"npz_shards/shard_{number}.npz"), **shard)
        np.savez_compressed(place(folder / f"npz_compressed_shards/shard_{number}.npz"), **shard)
        save_file(tensors(shard), place(folder / f"safetensors_shards/shard_{number}.safetensors"))
        torch.save(tensors(shard), place(folder / f"pt_shards/shard_{number}.pt"))

    latent = rows["latent"]
    captions = [caption_of(row) for row in rows["id"]]
    np.save(folder / "lone.npy", latent)
    np.save(place(folder / "npy_converted/fortran.npy"), np.asfortranarray(latent))
    np.save(folder / "npy_converted/big_endian.npy", rows["id"].astype(">i4"))
    np.save(folder / "npy_converted/caption.npy", np.array(captions))
    np.save(folder / "bfloat16_bits.npy", torch.tensor(latent).bfloat16().view(torch.int16).numpy())
    nested = {"image": {"mean": torch.tensor(latent).bfloat16()}, "caption": captions, "label": rows["id"].tolist()}
    torch.save(nested, folder / "nested.pt")
    torch.save((torch.tensor(latent), torch.tensor(rows["id"])), folder / "tuple.pt")


def write_samples(folder, rows):
    members = {}
    for row, latent in enumerate(rows["latent"]):
        sample = {"id": np.array(row), "latent": latent}
        text = np.full((1 + row % 3, 2), row, np.float32)
        members[f"item_{row}"] = text
        np.save(place(folder / f"npy_samples/{key_of(row)}.npy"), latent)
        np.save(place(folder / f"npy_twin/{key_of(row)}.npy"), text)
        np.save(place(folder / f"npy_sidecars/{row}.latent.npy"), latent)
        np.save(folder / f"npy_sidecars/{row}.text.npy", text)
        (folder / f"npy_sidecars/{row}.txt").write_bytes(caption_of(row).encode())
        np.savez(place(folder / f"npz_samples/{row}.npz"), **sample)
        np.savez_compressed(place(folder / f"npz_compressed_samples/{row}.npz"), **sample)
        save_file(tensors(sample), place(folder / f"safetensors_samples/{row}.safetensors"))
        torch.save(tensors(sample), place(folder / f"pt_samples/{row}.pt"))
    np.savez(folder / "members.npz", **members)
    np.savez_compressed(folder / "compressed_members.npz", **members)
    save_file(tensors(members), folder / "members.safetensors")
    torch.save(list(tensors(members).values()), folder / "members.pt")


def write_archives(folder, rows, shards):
    labels = [[f"{key_of(row)}.npy", 10 + row] for row in rows["id"].tolist()]
    for name, method in {"stored": zipfile.ZIP_STORED, "deflated": zipfile.ZIP_DEFLATED}.items():
        with zipfile.ZipFile(folder / f"{name}.zip", "w", method) as archive:
            for row, latent in enumerate(rows["latent"]):
                archive.writestr(f"{key_of(row)}.npy", npy_bytes(latent))
            archive.writestr("dataset.json", json.dumps({"labels": labels}))

    for number, shard in enumerate(shards):
        members = {}
        for row, latent in zip(shard["id"].tolist(), shard["latent"], strict=True):
            members[f"{row:05}.latent.npy"] = npy_bytes(latent)
            members[f"{row:05}.txt"] = caption_of(row).encode()
            members[f"{row:05}.cls"] = str(row % 3).encode()
            members[f"{row:05}.json"] = json.dumps({"width": 64 * row}).encode()
            members[f"{row:05}.jpg"] = b"\xff\xd8" + str(row).encode()
        write_tar(place(folder / f"tar_shards/shard-{number}.tar"), "w", members)
        write_tar(place(folder / f"tar_gz_shards/shard-{number}.tar.gz"), "w:gz", members)
        with zipfile.ZipFile(place(folder / f"zip_shards/shard-{number}.zip"), "w") as archive:
            for name, content in members.items():
                archive.writestr(name.replace(".latent", ""), content)


def write_tar(path, mode, members):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def arrow_table(shard):
    ids = shard["id"].tolist()
    columns = {
        "id": ids,
        "latent": pa.array(shard["latent"].tolist(), pa.list_(pa.list_(pa.float32()))),
        "raw": [latent.tobytes() for latent in shard["latent"]],
        "caption": [caption_of(row) for row in ids],
        "tokens": pa.array([list(range(row, row + 1 + row % 3)) for row in ids], pa.list_(pa.int32())),
        "meta": [{"even": row % 2 == 0, "score": None if row % 5 == 4 else row / 4} for row in ids],
        "tags": [CLASSES[: 1 + row % 3] for row in ids],
    }
    return pa.table(columns)


def write_columnar(folder, shards):
    zstd = pa.ipc.IpcWriteOptions(compression="zstd")
    saved_names = []
    for number, shard in enumerate(shards):
        table = arrow_table(shard)
        series = f"{number:05}-of-{len(shards):05}"
        pq.write_table(table, place(folder / f"parquet/train-{series}.parquet"), row_group_size=len(table) // 2 + 1)
        with pa.ipc.new_file(place(folder / f"arrow_files/part-{number}.arrow"), table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
        with pa.ipc.new_file(place(folder / f"feather/part-{number}.feather"), table.schema, options=zstd) as writer:
            writer.write_table(table)
        saved_names.append(f"data-{series}.arrow")
        with pa.ipc.new_stream(place(folder / "save_to_disk" / saved_names[-1]), table.schema) as writer:
            writer.write_table(table)

    # The layout of Hugging Face's `save_to_disk`, with the file that a later `map` leaves there.
    state = {"_data_files": [{"filename": name} for name in saved_names], "_fingerprint": "0", "_split": None}
    (folder / "save_to_disk/state.json").write_text(json.dumps(state))
    (folder / "save_to_disk/dataset_info.json").write_text(json.dumps({"description": "", "features": {}}))
    with pa.ipc.new_stream(folder / "save_to_disk/cache-0123456789abcdef.arrow", table.schema) as writer:
        writer.write_table(table)

    latent = np.concatenate([shard["latent"] for shard in shards]).astype(np.float32)
    classes = pa.array([CLASSES[row % 3] for row in range(len(latent))]).dictionary_encode()
    table = pa.table({"latent": pa.FixedShapeTensorArray.from_numpy_ndarray(latent), "class": classes})
    pq.write_table(table, folder / "tensors.parquet")
    with pa.ipc.new_stream(folder / "stream.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=5)


def write_tokens(folder, count):
    """Each file holds `count` blocks of 4 tokens, and a remainder."""
    tokens = (100 + np.arange(4 * count + 3)).astype(np.uint16)
    wide_tokens = tokens.astype(np.uint32) + 100_000
    tokens.tofile(folder / "nanogpt.bin")
    wide_tokens.tofile(folder / "wide.bin")
    np.save(folder / "tokens.npy", tokens.astype(np.int32))
    for number, part in enumerate(np.split(tokens, [4 * (count // 2) + 1])):
        part.tofile(place(folder / f"token_shards/shard_{number}.bin"))
    for name, magic, version, values in [("gpt2", 20240520, 1, tokens), ("llama3", 20240801, 7, wide_tokens)]:
        header = np.zeros(256, np.int32)
        header[:3] = magic, version, len(values)
        (folder / f"llmc_{name}.bin").write_bytes(header.tobytes() + values.tobytes())


def write_ours(folder, rows):
    ids = rows["id"].tolist()
    batch = tensors(rows) | {
        "flipped": torch.tensor(rows["latent"]).flip(-1),
        "text": [torch.arange(2.0 + 2 * (row % 3)).reshape(-1, 2).add(row).bfloat16() for row in ids],
        "height": [128 * (1 + row % 2) for row in ids],
        "name": [key_of(row) for row in ids],
        "caption": [caption_of(row) for row in ids],
        "raw": [bytes(row % 3) for row in ids],
        "meta": [{"width": 64 * row} for row in ids],
    }
    shard_size = len(ids) * (40 + rows["latent"][0].nbytes)
    with LatentWriter(folder / "ours", provenance={"encoder": "ramp"}, shard_size=shard_size) as writer:
        writer.write(batch)


def write_side_files(folder, count):
    """Tables to join and lists of rows. Those with keys are in reverse order."""

    def write(name, lines):
        place(folder / "side" / name).write_bytes("".join(f"{line}\n" for line in lines).encode())

    backwards = range(count - 1, -1, -1)
    records = [{"name": key_of(row), "label": 10 + row, "score": row / 4} for row in backwards]
    write("by_key.csv", ["name,label,score", *(f"{key_of(row)},{10 + row},{row / 4}" for row in backwards)])
    write("by_key.jsonl", map(json.dumps, records))
    pq.write_table(pa.Table.from_pylist(records), folder / "side/by_key.parquet")
    windows_paths = {row: "D:\\images\\" + key_of(row).replace("/", "\\") + ".jpg" for row in backwards}
    write("by_path.tsv", ["file\tlabel", *(f"{path}\t{10 + row}" for row, path in windows_paths.items())])
    write("by_id.csv", ["id;label;score", *(f"{row};{10 + row};{row},5" for row in backwards)])
    write("by_position.csv", ["label,group", *(f"{10 + row},{'ab'[row % 2]}" for row in range(count))])
    write("by_position_pandas.csv", [",label", *(f"{row},{10 + row}" for row in range(count))])
    np.save(folder / "side/label.npy", 10 + np.arange(count))

    chosen = [row for row in backwards if row % 4 != 1]
    write("rows.txt", chosen)
    write("rows.csv", ["row", *chosen])
    write("rows.json", [json.dumps(chosen)])
    write("keys.txt", map(key_of, chosen))
    write("keys.csv", ["name", *map(key_of, chosen)])
    write("bad_rows.txt", ["_row", 1, 6])
    np.save(folder / "side/rows.npy", chosen)
    np.save(folder / "side/mask.npy", np.arange(count) % 4 != 1)
