"""Draw configs, cut points and layouts over the datasets of `datasets.py`."""

from tests.release.configs import FIELDS, FILTERS, FIXTURES, FORMATS, JOINS

# Each folder's rows, the width of a latent and its shards. Some have more files and bytes than a fingerprint samples.
SIZES = {"small": (61, 2, 2), "medium": (96, 16, 3), "large": (150, 160, 7)}
# The rows of its two long datasets. Past 256, 4,096 and 65,536 rows, shuffles, filters and fingerprints work otherwise.
LONG_ROWS = {"small": 600, "medium": 6000, "large": 70_000}

# These store `id` and `latent` under those names, so that any of them can be mixed with any other.
_MIXABLE = [
    *("npy shards", "npy field folders", "npz shards", "npz compressed shards", "npz samples"),
    *("npz compressed samples", "safetensors shards", "safetensors samples", "pt shards", "pt samples"),
    *("parquet", "arrow files", "arrow compressed", "arrow save_to_disk", "ours"),
]
_WEIGHTS = [1, 2, 3, 10, 0.25, 0.7]
_GLOBAL_BATCH_SIZES = [4, 6, 8, 12]


def draw_trial(rng):
    """A config, the layout and step at which its state is saved, and the layout on which that is resumed."""
    size = rng.choice(list(SIZES))
    if rng.random() < 0.2:
        config = _long_sources(rng, LONG_ROWS[size]) | _order(rng, scale=LONG_ROWS[size] // 100)
    else:
        draw_data = rng.choices([_any_source, _one_source, _mixture], weights=[3, 2, 3])[0]
        config = draw_data(rng, SIZES[size][0]) | _order(rng, scale=1)
    return {
        "size": size,
        "config": config,
        "cut": rng.choice([0, rng.randrange(1, 8), rng.randrange(1, 40)]),
        "saved_on": _layout(rng, config),
        "resumed_on": _layout(rng, config),
        "resumed_with": rng.choices([{}, {"global_batch_size": 2 * config["global_batch_size"]}], weights=[4, 1])[0],
    }


def _any_source(rng, count):
    fixtures = {name: config["train"] for name, config in FIXTURES.items()}
    sources = rng.choices([FORMATS, fixtures, FILTERS, JOINS, FIELDS], weights=[4, 2, 1, 2, 1])[0]
    source = dict(rng.choice(list(sources.values())))
    if rng.random() < 0.3:
        source.setdefault("subsample", rng.choice([0.8, 0.9]))
    return {"train": source}


def _one_source(rng, count):
    source = _filtered(rng, {"path": "$DATA/ours"}, count)
    pad = rng.choice(["longest", 3, {"length": 2, "side": "left", "truncate": True}])
    text = rng.choice([None, {"pad": pad}, {"options": "text", "axis": 0}])
    latent = rng.choice([None, {"options": ["latent", "flipped"], "weights": [rng.choice(_WEIGHTS), 1]}])
    source["fields"] = {"id": None, "latent": latent, "text": text}
    return {"train": source, "bucket_by": rng.choice([None, "height", "text"])} | _transforms(rng)


def _mixture(rng, count):
    is_weighted = rng.random() < 0.6
    join = rng.choice([None, "$DATA/side/by_position.csv", {"path": "$DATA/side/by_id.csv", "key": "id"}])
    has_groups = isinstance(join, str)
    # Rows that have keys are not joined by position.
    names = [name for name in _MIXABLE if not (has_groups and name.endswith("samples"))]
    sources = []
    # No dataset comes twice: under `val_fraction`, sources must not overlap.
    for name in rng.sample(names, rng.randint(1, 4)):
        source = _filtered(rng, FORMATS[name], count)
        source["fields"] = {"id": None, "latent": {"cast": "float32"}}
        if join:
            source["join"] = join
            source["fields"]["label"] = None
        if is_weighted:
            source["weight"] = rng.choice(_WEIGHTS)
        sources.append(source)
    return {"train": sources, "bucket_by": "group" if has_groups else None} | _transforms(rng)


def _long_sources(rng, count):
    is_weighted = rng.random() < 0.5
    sources = []
    for name in rng.sample(["long_0", "long_1"], rng.randint(1, 2)):
        source = _filtered(rng, {"path": f"$DATA/{name}"}, count)
        if is_weighted:
            source["weight"] = rng.choice(_WEIGHTS)
        sources.append(source)
    return {"train": sources, "bucket_by": rng.choice([None, "group"])}


def _filtered(rng, source, count):
    filters = {
        "rows": rng.sample(range(count), count - rng.randrange(8)) if count < 1000 else None,
        "exclude": rng.sample(range(count), rng.randint(1, 5)),
        "where": rng.choice([f"id % {rng.choice([5, 7, 11])} != 1", f"3 <= id < {count - 4}", "latent[0] > -14"]),
        "subsample": rng.choice([0.8, 0.95]),
    }
    return source | {name: value for name, value in filters.items() if rng.random() < 0.25}


def _transforms(rng):
    choices = [
        ["RandomCrop", {"fields": "latent", "length": 1, "axis": 1}],
        ["Normalize", {"field": "latent", "mean": 0.5, "std": 2.0}],
        ["SamplePosterior", {"field": "latent", "spread": "logvar"}],
        ["DropCondition", {"fields": "id", "p": 0.3, "value": -1}],
        "keyed_draws",
    ]
    transforms = {"batch_transforms": [choice for choice in choices if rng.random() < 0.2]}
    if rng.random() < 0.2:
        transforms["transform"] = "draw_or_skip"
    return transforms


def _order(rng, scale):
    """`scale` multiplies all counts of rows, so that an epoch of long sources has few steps too."""
    block_rows = rng.choice([None, 3 * scale, 8 * scale])
    blocks = {"block_rows": block_rows, "window_blocks": rng.randint(1, 4), "stripes": rng.randint(1, 3)}
    order = {
        "global_batch_size": scale * rng.choice(_GLOBAL_BATCH_SIZES),
        "seed": rng.choice([0, rng.randrange(2**32)]),
        "shuffle": rng.choice([True, True, True, False, "block", blocks, blocks]),
        "drop_last": rng.random() < 0.5,
        "epoch_size": rng.choice([None, None, scale * rng.randint(24, 200)]),
    }
    if rng.random() < 0.3:
        order["val_fraction"] = rng.choice([0.1, 0.25])
        order["split_seed"] = rng.randrange(3)
    return order


def _layout(rng, config):
    accumulations = [1] if "val_fraction" in config else [1, 2]
    layouts = [
        {"world_size": world_size, "accumulate": accumulate}
        for world_size in range(1, 5)
        for accumulate in accumulations
        if config["global_batch_size"] % (world_size * accumulate) == 0
    ]
    return rng.choice(layouts)
