"""The setting that is most likely to help, judged by the stage that takes longest."""

import os

from lightning_latents.cli.bench.timing import Stages
from lightning_latents.config import BlockShuffle
from lightning_latents.loading.feeds.training import TrainingFeed

_SMALL_SHARE = 0.1
_LARGE_BATCH = 256  # rows. They outweigh the fixed cost of their batch
_MOST_WORKERS = 8  # that are proposed where there are none


def advise(feed: TrainingFeed, stages: Stages) -> str:
    seconds = stages.seconds
    total = sum(vars(seconds).values())
    is_locating_slow = feed.lanes.locate_is_slow and seconds.planning > seconds.copying
    has_work_for_workers = is_locating_slow or seconds.transforms + seconds.disk > _SMALL_SHARE * total
    if feed.options.num_workers and not has_work_for_workers:
        return "Try num_workers=0: there is little for workers to do, and each batch is copied once more for them."

    longest = max(vars(seconds), key=vars(seconds).__getitem__)
    if longest == "transforms":
        return f"Your own code takes longest. {_more_workers(feed)}{_whole_batches(feed)}"
    if longest == "disk":
        return f"Waiting for the storage takes longest. {_for_storage(feed)}"
    if longest == "copying":
        return f"Copying takes longest. {_fewer_bytes(feed)}"
    if is_locating_slow:
        return (
            f"Opening or decoding rows takes longest. {_more_workers(feed)} "
            "Or write the rows once with `lightning-latents pack`, and they are read in place."
        )
    if feed.whole_plan().largest_batch >= _LARGE_BATCH:
        return "Finding each row's fields takes longest. Name fewer `fields`, or store the small ones as one array."
    return "The fixed cost of each batch and field takes longest. Try a larger batch size, or name fewer `fields`."


def _more_workers(feed: TrainingFeed) -> str:
    workers = feed.options.num_workers
    cores = os.cpu_count() or 1
    if workers and not feed.options.persistent_workers:
        return "Try persistent_workers=True, and more workers if the rank has cores to spare."
    if workers >= cores:
        return f"The {workers} workers use all of this machine's cores already."
    return f"Try num_workers={min(2 * workers or _MOST_WORKERS, cores)} and persistent_workers=True."


def _whole_batches(feed: TrainingFeed) -> str:
    if feed.options.transform is None:
        return ""
    return " If the transform can work on a whole batch, give it as batch_transforms or device_transforms."


def _for_storage(feed: TrainingFeed) -> str:
    file_sets = feed.lanes.file_sets()
    is_remote = any(files.is_remote for files in file_sets)
    if not is_remote and not any(files.request_rows for files in file_sets):
        return 'If the data fits in memory, that ends after one epoch. If it does not, try read_ahead="rows".'
    if feed.options.shuffle is not False and not isinstance(feed.lanes.recipe.settings.shuffle, BlockShuffle):
        return 'Try shuffle="block", which reads from a few shards at a time.'
    if is_remote:
        return "Try a cache_limit that holds all of the data, so that only the first epoch downloads."
    return "Try copy_to_cache=True with a cache_dir on a quicker disk."


def _fewer_bytes(feed: TrainingFeed) -> str:
    outputs = feed.lanes.outputs
    name = max(outputs, key=lambda name: outputs[name].row_bytes)
    output = outputs[name]
    if output.cast != output.dtype:
        return f"Try {name!r} without cast=, and convert it on the device."
    if output.pad and feed.options.bucket_by is None:
        return f"Try bucket_by=Buckets({name!r}, edges=32) or pack=, so that less padding is written."
    return "It runs at about the speed of memory, so only fewer bytes help: name only the `fields` that you need."
