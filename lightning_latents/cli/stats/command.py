"""`lightning-latents stats`: each channel's mean and standard deviation, ready for `Normalize`."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.cli.output import show, yaml_lines
from lightning_latents.cli.plots import check_plot
from lightning_latents.cli.progress import progress
from lightning_latents.cli.sources import add_source_arguments, sources_from
from lightning_latents.cli.stats.moments import Moments
from lightning_latents.cli.stats.plot import plot
from lightning_latents.config import Source
from lightning_latents.dataset.batch.tensors import as_tensor, shape_of, torch_dtype
from lightning_latents.dataset.dataset import check_weights
from lightning_latents.dataset.fields.declared import presence_of
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import settle_outputs
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.errors import LatentsError, examples, suggest
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import hash_arrays
from lightning_latents.order.steering.weights import weight_schedule

# Small enough to stay in the processor's cache as float64.
_PIECE_BYTES = 2**21
_CHANNELS_PRINTED = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--axis",
        action="append",
        default=[],
        metavar="[FIELD=]AXIS",
        help="the axis of a row that holds the channels, for all fields or for one (default: 0)",
    )
    parser.add_argument("--plot", metavar="FILE", type=Path, help="also draw the channels, as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot(args.plot)
    sources = sources_from(args)
    if len(sources) == 1:
        sources = (replace(sources[0], weight=None),)
    check_weights(sources)
    readers = [_numeric_fields(open_source(each).without_skipped()) for each in sources if _first_weight(each, 1)]
    if len(readers) > 1:
        settle_outputs(readers)  # refuses sources whose fields disagree

    types = readers[0].types
    moments = {name: Moments(axis) for name, axis in _axes(args.axis, list(types)).items()}
    for reader in readers:
        _measure(reader, moments)

    fields = {name: _describe(types[name], own) for name, own in moments.items() if own.count}
    report = {"rows": sum(reader.source.selection.count for reader in readers), "fields": fields}
    if args.json:
        print(json.dumps(report))
    else:
        show(_report_lines(report))
    if args.plot:
        plot(args.plot, fields)
    return 0


def _numeric_fields(source: OpenSource) -> SourceReader:
    types = SourceReader(source).types
    names = [name for name, kind in types.items() if kind.cast and not kind.cast.startswith("complex")]
    if not names:
        raise LatentsError(
            f"{source.table.label} has no field of real numbers, only {examples(types)}. Declare the dtype of raw "
            "bytes, as in --fields '{latent: {dtype: float16, shape: [4, 32, 32]}}'."
        )
    return SourceReader(replace(source, fields={name: source.fields[name] for name in names}))


def _axes(given: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The channel axis of each field, from the values of `--axis`."""
    axes = {}
    for text in given:
        name, _, number = text.rpartition("=")
        if name and name not in names:
            raise LatentsError(f"--axis names {name!r}, which is no field of numbers. {suggest(name, names)}")
        try:
            axes[name] = int(number)
        except ValueError:
            raise LatentsError(f"--axis takes a whole number or FIELD=NUMBER, not {text!r}.") from None
    default = axes.get("", 0)
    return {name: axes.get(name, default) for name in names}


def _first_weight(source: Source, rows: int) -> float:
    """What a source of so many rows counts for as training starts."""
    if source.weight is None:
        return rows * source.repeats
    return float(weight_schedule(source.weight).knots[0][1])


def _measure(reader: SourceReader, moments: Mapping[str, Moments]) -> None:
    """Padding and defaults do not count. Each `Choice` is drawn, and each source is weighted, as in training."""
    source = reader.source
    weight = _first_weight(source.config, source.selection.count) / source.selection.count
    pieces = Pieces(source.selection, _PIECE_BYTES)
    with progress("Measuring", source.selection.count) as advance:
        for rows in pieces:
            seeds = hash_arrays(rows).view(np.int64)
            fields = reader.read(rows, seeds)
            for name, cells in fields.items():
                assert isinstance(cells, Cells)
                if name in reader.defaulted:
                    cells = _emptied(cells, cast(Cells, fields[presence_of(name)]))
                pieces.saw(int(cells.spans.sizes.sum()))
                for members, values in _by_shape(cells, reader.types[name]):
                    moments[name].add(values, weight)
                    if not moments[name].std.isfinite().all():
                        raise _nonfinite(source, name, rows[members], values)
            advance(len(rows))


def _emptied(cells: Cells, presence: Cells) -> Cells:
    """The same rows, of which those that took a default are empty, and so have a shape of their own."""
    is_present = presence.spans.gather(1).astype(np.int64)
    shapes = np.hstack([cast(Ints, cells.shapes), np.full_like(is_present, -1)]) * is_present
    return Cells(cells.spans.narrow(0, cells.spans.sizes * is_present[:, 0]), shapes)


def _by_shape(cells: Cells, value_type: ValueType) -> Iterator[tuple[Ints | slice, torch.Tensor]]:
    """The rows of each shape, as their places and one stacked tensor. Empty rows are left out."""
    shapes = cells.shapes
    assert shapes is not None
    if (shapes == shapes[0]).all():
        shape_numbers = np.zeros(len(shapes), np.int64)
    else:
        shape_numbers = np.unique(shapes, axis=0, return_inverse=True)[1].ravel()
    for _, members in groups(shape_numbers):
        spans = cells.spans[members]
        size = int(spans.sizes[0])
        if size:
            shape = (len(spans), *shape_of(shapes[members][0]))
            values = as_tensor(spans.gather(size), torch_dtype(str(value_type.dtype)), shape)
            yield members, values.to(torch_dtype(str(value_type.cast)))


def _nonfinite(source: OpenSource, name: str, rows: Ints, values: torch.Tensor) -> LatentsError:
    is_finite = values.double().square().isfinite().view(len(rows), -1).all(dim=1).numpy()
    return LatentsError(
        f"Field {name!r} of {source.describe(int(rows[is_finite.argmin()]))} holds NaN, infinity or a value too large "
        "to square. List such rows with `lightning-latents verify`, and leave them out with --exclude."
    )


def _describe(value_type: ValueType, moments: Moments) -> dict[str, Any]:
    pooled = moments.pooled()
    overall = {"mean": pooled.mean.item(), "std": pooled.std.item()}
    channels = overall if moments.axis is None else {"mean": moments.mean.tolist(), "std": moments.std.tolist()}
    return {"dtype": value_type.cast, "values": moments.values, "axis": moments.axis, **channels, "overall": overall}


def _report_lines(report: Mapping[str, Any]) -> Iterator[str]:
    fields = report["fields"]
    yield f"{report['rows']:,} rows"
    for name, field in fields.items():
        yield ""
        yield f"{name!r} ({field['dtype']}): mean {field['overall']['mean']:.6g}, std {field['overall']['std']:.6g}"
        if field["axis"] is not None:
            yield from _channel_lines(field)

    # Beside floats, whole numbers are labels or tokens. Alone, they may be quantised latents.
    floats = {name: field for name, field in fields.items() if "float" in field["dtype"]}
    transforms = [
        _normalize_config(name, field)
        for name, field in (floats or fields).items()
        if field["axis"] is not None and len(field["mean"]) <= _CHANNELS_PRINTED
    ]
    if transforms:
        yield ""
        yield "For the config, under data:"
        yield from yaml_lines({"device_transforms": transforms})


def _channel_lines(field: Mapping[str, Any]) -> Iterator[str]:
    count = len(field["mean"])
    if count > _CHANNELS_PRINTED:
        yield f"  {count:,} channels on axis {field['axis']}; --json lists them."
    else:
        yield f"  {'channel':>7} {'mean':>13} {'std':>13}   (axis {field['axis']})"
        for channel, (mean, std) in enumerate(zip(field["mean"], field["std"], strict=True)):
            yield f"  {channel:>7} {mean:>13.6g} {std:>13.6g}"
    constant = [channel for channel, std in enumerate(field["std"]) if not std]
    if constant:
        yield f"  These channels never vary, so Normalize needs a std of 1 for them: {examples(constant)}."


def _normalize_config(name: str, field: Mapping[str, Any]) -> dict[str, Any]:
    means = [_rounded(mean) for mean in field["mean"]]
    stds = [_rounded(std) or 1.0 for std in field["std"]]
    arguments = {"field": name, "mean": means, "std": stds, "axis": field["axis"]}
    return {"class_path": "lightning_latents.transforms.Normalize", "init_args": arguments}


def _rounded(value: float) -> float:
    """Nine digits tell all float32 values apart."""
    return float(f"{value:.9g}")
