"""`bench`: how fast a config's training data is read, where the time goes, and what would help."""

import argparse
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, fields
from typing import Any

from lightning_latents.cli.bench.advice import advise
from lightning_latents.cli.bench.timing import measure_speed, measure_stages
from lightning_latents.cli.output import aligned, show
from lightning_latents.cli.runs.config import RunConfig, add_run_arguments
from lightning_latents.cli.runs.user_code import build_functions
from lightning_latents.config.values import number
from lightning_latents.loading.feeds.training import TrainingFeed
from lightning_latents.loading.loader import default_options
from lightning_latents.loading.options import FUNCTION_OPTIONS, Options

# Evaluation is not measured, and device transforms take the device's time.
_NOT_RUN = ("eval_transform", "device_transforms")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--seconds", type=float, default=5.0, help="the length of each of the two measurements")


def run(args: argparse.Namespace) -> int:
    seconds = number("--seconds", args.seconds)
    start = time.perf_counter()
    config = RunConfig(args.config, args.allow_import)
    placement = config.placement(args.world_size, args.accumulate)
    open_seconds = time.perf_counter() - start

    with closing(TrainingFeed(config.dataset, _options(config.data, args.allow_import), placement)) as feed:
        speed = measure_speed(feed, seconds)
        feed.close()  # its workers would disturb the next measurement
        stages = measure_stages(feed, seconds)
        advice = advise(feed, stages)
    report = {
        "open_seconds": open_seconds,
        "first_batch_seconds": speed.first_batch_seconds,
        "batches_per_second": speed.batches / speed.seconds,
        "rows_per_second": speed.rows / speed.seconds,
        "bytes_per_second": speed.rows / speed.seconds * stages.row_bytes,
        "seconds_per_batch": asdict(stages.seconds),
        "advice": advice,
    }
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show(_lines(report))
    return 0


def _options(data: Mapping[str, Any], allow_import: bool) -> Options:
    names = {field.name for field in fields(Options)}.intersection(data).difference(_NOT_RUN)
    functions = {name: build_functions(name, data[name], allow_import) for name in names.intersection(FUNCTION_OPTIONS)}
    return default_options(**{name: data[name] for name in names} | functions)


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"One rank reads {report['rows_per_second']:,.0f} rows, {report['bytes_per_second'] / 1e6:,.1f} MB and "
        f"{report['batches_per_second']:,.1f} batches a second."
    )
    yield f"Opening took {report['open_seconds']:.2f} s, and the first batch {report['first_batch_seconds']:.2f} s."
    yield ""
    stages = report["seconds_per_batch"]
    total = sum(stages.values())
    lines = [(name, f"{1000 * seconds:,.3f}", f"{seconds / total:.0%}") for name, seconds in stages.items()]
    yield from aligned([("work", "ms a batch", "share"), *lines])
    yield ""
    yield f"If a batch takes your model less than {1000 / report['batches_per_second']:,.3g} ms, it will wait for data."
    yield report["advice"]
