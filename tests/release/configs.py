"""The configs that a release is pinned with, over the files of `datasets.py`, `spellings.py` and `tests/fixtures`."""

from tests.release.spellings import OTHER_VALUES, SAME_VALUES


def source(path, **arguments):
    return {"path": f"$DATA/{path}", **arguments}


def side(name):
    return f"$DATA/side/{name}"


def samples(path, **arguments):
    return source(path, layout="samples", **arguments)


def config(train, **arguments):
    return {"train": train, "global_batch_size": 4, **arguments}


def fixture(name, **arguments):
    return config({"path": f"$FIXTURES/{name}", **arguments}, global_batch_size=12)


# Every format, with the known rows.
FORMATS = {
    "npy shards": source("npy_shards"),
    "npy field folders": source("npy_field_folders"),
    "npy lone file": source("lone.npy"),
    "npy glob": source("npy_shards/latent_*.npy", layout="stacked"),
    "npy converted": source("npy_converted", layout="stacked"),
    "npy bfloat16 bits": source("bfloat16_bits.npy", fields={"bfloat16_bits": {"dtype": "bfloat16"}}),
    "npy class folders": source("npy_samples", fields=["npy_samples", "_key", "_folder", "_folder_index"]),
    "npy sidecars": samples("npy_sidecars"),
    "npz shards": source("npz_shards"),
    "npz compressed shards": source("npz_compressed_shards"),
    "npz samples": samples("npz_samples"),
    "npz compressed samples": samples("npz_compressed_samples"),
    "npz members": source("members.npz"),
    "npz compressed members": samples("compressed_members.npz"),
    "safetensors shards": source("safetensors_shards"),
    "safetensors samples": samples("safetensors_samples"),
    "safetensors members": samples("members.safetensors", fields=["members", "_key"]),
    "pt shards": source("pt_shards"),
    "pt samples": samples("pt_samples"),
    "pt members": samples("members.pt"),
    "pt nested": source("nested.pt"),
    "pt tuple": source("tuple.pt"),
    "zip stored": source("stored.zip"),
    "zip deflated": source("deflated.zip", fields=["deflated", "label", "_key", "_folder"]),
    "zip shards": source("zip_shards"),
    "tar shards": source("tar_shards"),
    "tar gz shards": source("tar_gz_shards", fields=["latent", "jpg", "_key"]),
    "parquet": source("parquet"),
    "parquet bytes": source("parquet", fields={"x": {"name": "raw", "dtype": "float16", "shape": [2, -1]}}),
    "parquet tensors": source("tensors.parquet"),
    "arrow files": source("arrow_files"),
    "arrow compressed": source("feather"),
    "arrow stream": source("stream.arrow"),
    "arrow save_to_disk": source("save_to_disk"),
    "tokens nanogpt": source("nanogpt.bin", block_size=4, fields={"tokens": {"cast": "int64"}}),
    "tokens declared": source("wide.bin", block_size=4, fields={"tokens": {"dtype": "uint32"}}),
    "tokens shards": source("token_shards", block_size=4),
    "tokens npy": source("tokens.npy", block_size=4),
    "tokens llm.c gpt2": source("llmc_gpt2.bin", block_size=4),
    "tokens llm.c llama3": source("llmc_llama3.bin", block_size=4),
    "csv": source("side/by_key.csv"),
    "jsonl": source("side/by_key.jsonl"),
    "ours": source("ours", expect={"encoder": "ramp"}),
}

FILTERS = {
    "where numbers": source("npy_shards", where="id % 3 != 1 and latent[0] < 0"),
    "where text": source("ours", fields=["id"], where="not caption.endswith('!!') or meta.width > 600"),
    "where size": source("ours", fields=["id"], where="size(raw) > 0"),
    "where not null": source("parquet", fields=["id"], where="meta.score is not None"),
    "rows listed": source("npy_shards", rows=[9, 0, 2, 3, 5, 7, 11]),
    "rows txt": source("npy_shards", rows=side("rows.txt")),
    "rows csv": source("npy_shards", rows=side("rows.csv")),
    "rows json": source("npy_shards", rows=side("rows.json")),
    "rows npy": source("npy_shards", rows=side("rows.npy")),
    "rows mask": source("npy_shards", rows=side("mask.npy")),
    "rows keys txt": samples("npy_samples", rows=side("keys.txt")),
    "rows keys csv": samples("npy_samples", rows=side("keys.csv")),
    "exclude listed": source("npz_shards", exclude=[0, 7]),
    "exclude keys": source("stored.zip", exclude=["cat/003", "dog/001"]),
    "exclude from verify": samples("npy_samples", exclude=side("bad_rows.txt")),
    "subsample": source("safetensors_shards", subsample=0.75),
    "all filters": source("pt_shards", rows=side("rows.txt"), exclude=[2], where="id != 7", subsample=0.9),
}

JOINS = {
    "join csv by key": samples("npy_samples", join={"path": side("by_key.csv"), "key": "name"}),
    "join csv by the one column of keys": samples("npy_samples", join=side("by_key.csv")),
    "join jsonl by key": samples("npy_samples", join={"path": side("by_key.jsonl"), "key": "name"}),
    "join parquet by key": samples("npy_samples", join={"path": side("by_key.parquet"), "key": "name"}),
    "join windows paths": samples("npy_samples", join={"path": side("by_path.tsv"), "key": "file"}),
    "join twin folder": samples("npy_samples", join="$DATA/npy_twin"),
    "join by a number field": source("npy_shards", join={"path": side("by_id.csv"), "key": "id"}),
    "join by a text field": source("ours", fields=["id", "label"], join={"path": side("by_key.csv"), "key": "name"}),
    "join csv by position": source("npy_shards", join=side("by_position.csv")),
    "join pandas csv by position": source("npy_shards", join=side("by_position_pandas.csv")),
    "join npy by position": source("npz_shards", join=side("label.npy")),
    "join stacks and filters": samples(
        "npy_samples",
        join={"path": side("by_key.csv"), "fields": {"target": {"name": ["label", "score"], "cast": "float32"}}},
        where="score >= 0.5",
    ),
}

FIELDS = {
    "shape and cast": source("ours", fields={"z": {"name": "latent", "shape": [-1], "cast": "bfloat16"}}),
    "pad longest": source("ours", fields={"text": {"pad": "longest"}}),
    "pad to a length": source("parquet", fields={"tokens": {"pad": {"length": 4, "value": -100}}}),
    "pad left and truncate": source("ours", fields={"text": {"pad": {"length": 2, "side": "left", "truncate": True}}}),
    "choice of fields": source("ours", fields={"latent": {"options": ["latent", "flipped"], "weights": [3, 1]}}),
    "choice on an axis": source("ours", fields={"token": {"options": "text", "axis": 0}}),
    "choice group": source(
        "ours",
        fields={name: {"options": name, "axis": 0, "group": "view"} for name in ["latent", "flipped"]},
    ),
    "flatten": source("npy_shards", flatten=True),
    "flatten and exclude": source("ours", fields=["latent", "caption"], flatten=True, exclude=[0, 5]),
}

NPY = source("npy_shards")
UNEVEN = source("ours", fields=["id", "text"])
LONG = source("long.npy")
MIXTURE = [NPY, source("safetensors_shards", where="id < 9")]
WEIGHTED = [MIXTURE[0] | {"weight": 3}, MIXTURE[1] | {"weight": 1}]
REWEIGHTED = [MIXTURE[0] | {"weight": 0.3}, MIXTURE[1] | {"weight": 0.7}]

ORDERS = {
    "no shuffle": config(NPY, shuffle=False),
    "another seed": config(NPY, seed=7),
    "whole tail": config(source("npy_shards", exclude=[4, 5]), drop_last=False),
    "short epochs": config(NPY, epoch_size=8),
    "files in a given order": config({"path": [f"$DATA/npz_shards/shard_{number}.npz" for number in (2, 0, 1)]}),
    "block shuffle by shards": config(NPY, shuffle="block"),
    "block shuffle with stripes": config(NPY, shuffle={"block_rows": 2, "window_blocks": 2, "stripes": 2}),
    "block shuffle of a mixture": config(WEIGHTED, shuffle={"window_blocks": 1}),
    "mixture": config(MIXTURE),
    "weighted mixture": config(WEIGHTED, epoch_size=24),
    "mixture weighted by fractions": config(REWEIGHTED),
    "buckets by shape": config(UNEVEN, bucket_by="text"),
    "buckets by number": config(UNEVEN, bucket_by="height", drop_last=False),
    "buckets by joined text": config(JOINS["join csv by position"], bucket_by="group"),
    "buckets of a mixture": config(
        [
            source("ours", fields=["id"], weight=2),
            source("npy_shards", fields=["id"], join=side("heights.csv"), weight=1),
        ],
        bucket_by="height",
    ),
    "long filter": config(LONG | {"where": "long % 7 != 0"}, global_batch_size=8, epoch_size=32),
    "long buckets": config(source("long_buckets.npz"), bucket_by="bucket", global_batch_size=8, epoch_size=32),
    "many shards": config(source("many_shards", layout="stacked"), global_batch_size=8, epoch_size=32),
    "row transform": config(NPY, transform="draw_or_skip"),
    "batch transforms": config(
        UNEVEN | {"where": "id % 3 != 0"},
        batch_transforms=[
            ["RandomCrop", {"fields": "text", "length": 2}],
            ["DropCondition", {"fields": "id", "p": 0.5, "value": -1}],
            "keyed_draws",
        ],
    ),
}

SPLITS = {
    "val_fraction": config(NPY, val_fraction=0.25),
    "val_fraction with a seed": config(NPY, val_fraction=0.3, split_seed=5, seed=2),
    "val_fraction of keyed rows": config(samples("npy_samples", join=side("by_key.csv")), val_fraction=0.25),
    "val_fraction after filters": config(source("parquet", exclude=[3], where="id != 8"), val_fraction=0.25),
    "val_fraction of flat rows": config(FIELDS["flatten"], val_fraction=0.25),
    "val_fraction of tokens": config(FORMATS["tokens nanogpt"], val_fraction=0.25),
    "val_fraction of a mixture": config(
        [source("lone.npy", fields={"x": "lone"}, weight=1), source("other.npy", fields={"x": "other"}, weight=2)],
        val_fraction=0.25,
    ),
    "val_fraction with buckets": config(UNEVEN, val_fraction=0.25, bucket_by="height", drop_last=False),
    "val_fraction with blocks": config(NPY, val_fraction=0.25, shuffle="block"),
    "val_fraction of a long filter": config(
        LONG | {"where": "long % 7 != 0"}, val_fraction=0.005, global_batch_size=8, epoch_size=32
    ),
}

_PLAIN_FIXTURES = """
    mds_ndarray mds_dynamic mds_zstd mds_merged mds_uint8 litdata_dict litdata_dict_v0_2_17 litdata_tuple litdata_nested
    litdata_varlen litdata_zstd litdata_zstd_chunk litdata_zstd_sample litdata_arrow safetensors_shards
"""
FIXTURES = {name: fixture(name) for name in _PLAIN_FIXTURES.split()} | {
    "mds_bytes": fixture(
        "mds_bytes",
        where="size(latents_512) > 0",
        fields={"latent": {"name": "latents_512", "dtype": "float16", "shape": [4, 8, 8]}, "caption": "caption"},
    ),
    "mds_pickle": fixture("mds_pickle", allow_pickle=True),
    "litdata_pickle": fixture("litdata_pickle", fields=["latent"]),
    "litdata_tokens": fixture("litdata_tokens", block_size=16),
    "litdata_tokens_numpy": fixture("litdata_tokens_numpy", block_size=16),
    "litdata_tokens_v0_2_17": fixture("litdata_tokens_v0_2_17", block_size=16),
    "npy_dirs": fixture("npy_dirs/features", join="$FIXTURES/npy_dirs/labels"),
    "npz_stored": fixture("npz_stored/clouds.npz", join="$FIXTURES/npz_stored/labels.csv"),
}

TABLES = {name: source(f"tables/{name}") for name in SAME_VALUES | OTHER_VALUES} | {
    "missing_integers.csv": source("tables/missing_integers.csv", where="label is not None"),
    "in two files": source("tables/parts/*.csv"),
}

TOKENS = source("chat", fields=["id", "tokens"])
PACK = {"fields": "tokens", "length": 16, "value": -100}
SCHEDULED = [MIXTURE[0] | {"weight": {0: 3, 2: 1}}, MIXTURE[1] | {"weight": 1}]

# What 839d40b does not know.
SINCE_THE_FIRST_RELEASE = {
    "sizes of buckets": config(UNEVEN, bucket_by={"by": "height", "sizes": {"128": 2}}, loss_weight="rows"),
    "ranges with a budget": config(
        source("chat", fields={"tokens": {"pad": "bucket"}}), bucket_by={"by": "tokens", "edges": 3, "budget": 24}
    ),
    "buckets of two keys": config(UNEVEN, bucket_by={"by": ["_source", "height"]}, drop_last=False),
    "packs": config(TOKENS, pack=PACK, loss_weight="tokens", global_batch_size=2),
    "packs in blocks": config(TOKENS, pack=PACK, shuffle={"block_rows": 8}, global_batch_size=2),
    "pad to a multiple": config(
        source("chat", fields={"tokens": {"pad": {"length": "longest", "multiple": 4, "mask": "keep"}}})
    ),
    "scheduled weights": config(SCHEDULED),
    "scheduled batch size": config(NPY, global_batch_size={0: 2, 2: 4}),
    "skip_steps": config(NPY, skip_steps={2: 1}),
    "skip_rows": config(NPY | {"skip_rows": [3, 4]}),
    "repeats": config([MIXTURE[0] | {"repeats": 1.5}, MIXTURE[1]]),
    "row_weight": config(TOKENS | {"row_weight": "1 / count(speaker)"}),
    "split_by a field": config(TOKENS, val_fraction=0.3, split_by="speaker"),
    "split_by the key": config(samples("npy_samples"), val_fraction=0.3, split_by="_key", global_batch_size=2),
    "crop": config(source("chat", fields={"tokens": {"crop": {"length": 2}}})),
    "scattered crop": config(source("chat", fields={"tokens": {"crop": {"length": 2, "scattered": True}}})),
    "classes": config(source("chat", fields={"speaker": {"classes": True}})),
    "blocks of token lists": config(source("chat", fields=["tokens"], block_size=8, stride=6, documents=True)),
    "hdf5": config(source("chunked.h5")),
    "megatron": config(source("megatron/text.bin", format="megatron")),
    "raw": config(source("rows.f32", format="raw", fields={"x": {"dtype": "float32", "shape": [2]}})),
    "ours, appended to": config(source("chat")),
    "ours, version 2": config(source("captions", fields={"text": {"options": {"pad": "longest"}, "axis": 0}})),
}

# A run whose config changed on the way: its config now, and the earlier ones, each of which ran for a step.
_CONTINUED = {"on_data_change": "continue"}
HISTORIES = {
    "resumed with a larger batch": (config(NPY), [config(NPY, global_batch_size=2)]),
    "resumed with the sources swapped": (config(WEIGHTED[::-1]), [config(WEIGHTED)]),
    "resumed with other fields": (config(source("ours", fields=["latent"])), [config(UNEVEN)]),
    "continued with another source": (config(MIXTURE, **_CONTINUED), [config(NPY)]),
    "saved after a change of weights": (config(REWEIGHTED), [config(WEIGHTED), config(REWEIGHTED, **_CONTINUED)]),
    "saved after a change of seed": (config(NPY, seed=1), [config(NPY), config(NPY, seed=1, **_CONTINUED)]),
    "saved after rows were skipped": (
        config(NPY | {"skip_rows": [3]}),
        [config(NPY), config(NPY | {"skip_rows": [3]})],
    ),
}


def all_configs():
    sources = FORMATS | FILTERS | JOINS | FIELDS
    configs = {name: config(train) for name, train in sources.items()} | ORDERS | SPLITS | SINCE_THE_FIRST_RELEASE
    configs |= {f"fixture {name}": value for name, value in FIXTURES.items()}
    configs |= {f"table {name}": config(train, global_batch_size=2) for name, train in TABLES.items()}
    return configs
