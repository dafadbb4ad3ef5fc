"""Small copies of the caches of other trainers. Every value of row `i` lies between `i` and `i + 1`."""

import io
import json
import math
import sqlite3
from contextlib import closing
from hashlib import md5, sha256

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

ROWS = 12
CONTEXT = 4
HOOK = "blocks.5.hook_mlp_out"


def values(row, *shape, dtype=torch.float32):
    return (row + torch.arange(math.prod(shape)).reshape(shape) % 7 / 8).to(dtype)


def rows_in(batch):
    return batch.flatten(1)[:, 0].long().tolist()


def size_of(row):
    """Of the latent. There are three, for four rows each."""
    return [(4, 6), (6, 4), (6, 6)][row % 3]


def latent(row, *frames, dtype=torch.float32):
    return values(row, 16, *frames, *size_of(row), dtype=dtype)


def made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def kohya(data):
    for row in range(ROWS):
        stem = made(data / "images" / ["10_cat", "2_dog"][row % 2]) / f"photo_{row // 2}"
        height, width = size_of(row)
        arrays = {"latents": latent(row), "latents_flipped": latent(row).flip(-1)}
        arrays |= {"original_size": [8 * width, 8 * height], "crop_ltrb": [0, 0, 8 * width, 8 * height]}
        sized = {f"{name}_{height}x{width}": np.asarray(array) for name, array in arrays.items()}
        np.savez(f"{stem}_{8 * width:04}x{8 * height:04}_flux.npz", **sized)
        text = {"l_pooled": values(row, 8), "t5_out": values(row, 5, 8), "txt_ids": np.zeros((5, 3), "f4")}
        np.savez(f"{stem}_flux_te.npz", **text, t5_attn_mask=np.ones(5, int), apply_t5_attn_mask=False)
        stem.with_suffix(".txt").write_text(f"row {row}")
        stem.with_suffix(".png").write_bytes(b"\x89PNG")


def video_of(row):
    """Rows 0 and 3 are clips of one video, and so on. The last of the three sizes has images."""
    return row if row % 3 == 2 else row - row % 6 + row % 3


def musubi(data):
    folder = made(data / "cache")
    for row in range(ROWS):
        height, width = size_of(row)
        frames = 1 if row % 3 == 2 else 2
        stem = "my" + "_clip" * video_of(row)
        span = f"_{5 * row:05}-005" if frames > 1 else ""
        tensors = {f"latents_{frames}x{height}x{width}_bfloat16": latent(row, frames, dtype=torch.bfloat16)}
        save_file(tensors, folder / f"{stem}{span}_{8 * width:04}x{8 * height:04}_wan.safetensors")
        text = values(video_of(row), 2 + video_of(row), 8, dtype=torch.bfloat16)
        save_file({"varlen_t5_bfloat16": text}, folder / f"{stem}_wan_te.safetensors")


def fastvideo(data):
    def columns(name, tensor):
        return {f"{name}_bytes": tensor.numpy().tobytes(), f"{name}_shape": tensor.shape, f"{name}_dtype": "float32"}

    for worker in range(2):
        rows = [
            {"id": f"clip{row}", "caption": f"row {row}", "file_name": f"clip{row}.mp4"}
            | columns("vae_latent", latent(row, 2))
            | columns("text_embedding", values(row, 2 + row, 8))
            for row in range(worker, ROWS, 2)
        ]
        path = made(data / "combined_parquet_dataset" / f"worker_{worker}") / "data_chunk_0.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, compression="zstd")


def open_sora(data):
    lines = ["path,text,latents_path,text_t5_path,text_clip_path"]
    for row in range(ROWS):
        stem = made(data / "latents") / f"clip{row}"
        tensors = {".pt": latent(row, 2), "_t5.pt": values(row, 5, 8), "_clip.pt": values(row, 8)}
        for ending, tensor in tensors.items():
            torch.save(tensor, f"{stem}{ending}")
        lines.append(",".join([f"videos/clip{row}.mp4", f"row {row}", *(f"{stem}{ending}" for ending in tensors)]))
    (made(data / "meta") / "clips.csv").write_text("\n".join(lines))


def activations():
    """The columns of SAELens. Here a row of the batch is a token."""
    vectors = torch.stack([values(token, 8) for token in range(ROWS)]).view(-1, CONTEXT, 8)
    return {HOOK: vectors.tolist(), "token_ids": torch.arange(ROWS).view(-1, CONTEXT).tolist()}


def saelens(data):
    """`tests/huggingface` has the same from the real writer."""
    types = {HOOK: pa.list_(pa.list_(pa.float32())), "token_ids": pa.list_(pa.int32(), CONTEXT)}
    table = pa.table(activations(), pa.schema(types))
    name = "data-00000-of-00001.arrow"
    with pa.ipc.new_stream(made(data / "activations") / name, table.schema) as stream:
        stream.write(table)
    (data / "activations/state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))


def diffusion_pipe(data):
    folder = made(data / "pipe/cache/flux/cache_512x512x1/latents")
    with closing(sqlite3.connect(folder / "metadata.db")) as index, index:
        index.execute("CREATE TABLE items(shard, shard_index)")
        for shard in range(2):
            index.execute(f"CREATE TABLE shard_{shard}(offset, size)")
            content = b""
            for place, row in enumerate(range(shard, ROWS, 2)):
                item = {"latents": values(row, 16, 4, 4), "mask": None, "image_spec": (None, "a.png")}
                stream = io.BytesIO()
                torch.save(item | {"caption": f"row {row}"}, stream)
                index.execute("INSERT INTO items VALUES(?, ?)", (shard, place))
                index.execute(f"INSERT INTO shard_{shard} VALUES(?, ?)", (len(content), stream.tell()))
                content += stream.getvalue()
            (folder / f"shard_{shard}.bin").write_bytes(content)


def simpletuner(data):
    for row in range(ROWS):
        caption = f"row {row}"
        (made(data / "tuner/images") / f"photo{row}.txt").write_text(f"{caption}\n")
        torch.save(latent(row), made(data / "tuner/cache/vae") / f"{sha256(b'photo%d' % row).hexdigest()}.pt")
        text = {"prompt_embeds": values(row, 1, 5, 8), "pooled_prompt_embeds": values(row, 8)}
        torch.save(text, made(data / "tuner/cache/text") / f"{md5(caption.encode()).hexdigest()}-flux.pt")
