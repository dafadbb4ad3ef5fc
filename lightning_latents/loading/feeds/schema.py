"""The form of a batch as the model gets it. The user's code may change it, so a few small batches are made."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_latents.dataset.fields.schema import FieldSchema, common_shape, schema_of
from lightning_latents.dataset.lanes import Lanes
from lightning_latents.loading.delivery import Delivery
from lightning_latents.loading.locating import Locator
from lightning_latents.loading.options import Function, Options
from lightning_latents.loading.user_code.callables import generators_restored
from lightning_latents.loading.user_code.finisher import Finisher
from lightning_latents.order.plans.evaluation import EvaluationPlan
from lightning_latents.order.plans.plan import Plan
from lightning_latents.order.plans.training import plan_epoch
from lightning_latents.order.recipe import Layout
from lightning_latents.storage.remote.ranges import probing

_BATCHES = 4
_LAYOUT = Layout(batch_size=2, drop_last=False)
_OF_THE_WHOLE_BATCH = ("cu_seqlens",)  # its first axis does not count rows


def batch_schema(lanes: Lanes, options: Options, training: bool, device: torch.device | None) -> Any:
    """A batch's dicts and tuples, with a `FieldSchema` in the place of each field."""
    stored, batches = _sample(lanes, options, training, device)
    schema = _schema(batches)
    if not isinstance(schema, dict):
        return schema
    for name, output in lanes.outputs.items():
        for key, declared in schema_of(name, output).items():
            if isinstance(schema.get(key), FieldSchema):
                before = [batch.get(key) for batch in stored]
                after = [batch[key] for batch in batches]
                schema[key] = declared if key in _OF_THE_WHOLE_BATCH else _widened(schema[key], declared, before, after)
    return schema if options.as_tuple is None else tuple(schema[name] for name in options.as_tuple)


def _sample(
    lanes: Lanes, options: Options, training: bool, device: torch.device | None
) -> tuple[list[Mapping[str, Any]], list[Any]]:
    """Some batches before and after the user's code. Making them leaves no trace in the run."""
    options = replace(
        options,
        batch_transforms=_with_copied_modules(options.batch_transforms),
        device_transforms=_with_copied_modules(options.device_transforms),
        pin_memory=False,
        reseed=False,
    )
    locator = Locator(lanes, options, training)
    finish = Finisher(locator, options)
    deliver = Delivery(lanes, replace(options, as_tuple=None), training, device, 1)
    plan = _small_plan(lanes, training)
    stored: list[Mapping[str, Any]] = []
    batches = []
    gpus = [device] if device and device.type == "cuda" else []
    with probing(), generators_restored(), torch.random.fork_rng(gpus):
        for number in range(min(len(plan), _BATCHES)):
            located = locator.locate(plan, range(number, number + 1))
            stored.append(located.copy(0, None))
            finished = finish(located, 0, located.copy(0, None))
            batch = deliver(replace(finished, skipped=()))
            is_collated_tuple = isinstance(batch, list) and options.collate_fn is None  # PyTorch makes a list of one
            batches.append(tuple(batch) if is_collated_tuple else batch)
    return stored, batches


def _with_copied_modules(functions: Sequence[Function]) -> list[Function]:
    """A module may keep running statistics."""
    return [copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function for function in functions]


def _small_plan(lanes: Lanes, training: bool) -> Plan:
    recipe = replace(lanes.recipe, buckets=None, costs={}, skip_steps={})
    if not training:
        return EvaluationPlan(recipe, _LAYOUT)
    sources = tuple(replace(source, schedule=None) for source in recipe.sources)
    return plan_epoch(replace(recipe, sources=sources), _LAYOUT, epoch=0)


def _schema(values: Sequence[Any]) -> Any:
    """`values` has the same part of each batch."""
    first = values[0]
    if isinstance(first, Mapping):
        shared = [key for key in first if all(key in value for value in values)]
        return {key: _schema([value[key] for value in values]) for key in shared}
    if isinstance(first, tuple) and not all(isinstance(item, str | bytes) for item in first):
        return tuple(map(_schema, zip(*values, strict=True)))
    row = first[0] if isinstance(first, tuple | list) and first else first
    if not isinstance(row, torch.Tensor):
        return FieldSchema(type(row) if isinstance(row, str | bytes | int) else object, None)
    return FieldSchema(row.dtype, common_shape([shape for value in values for shape in _row_shapes(value)]))


def _row_shapes(value: Any) -> list[tuple[int, ...]]:
    """A field of arrays is one tensor, or a list with one for each row."""
    if isinstance(value, torch.Tensor):
        return [tuple(value.shape[1:])]
    return [tuple(row.shape) for row in value if isinstance(row, torch.Tensor)] if isinstance(value, list) else []


def _widened(seen: FieldSchema, declared: FieldSchema, before: Sequence[Any], after: Sequence[Any]) -> FieldSchema:
    """A few rows may agree by chance. So an axis that differs in the data stays open, unless it was cut."""
    if seen.shape is None or declared.shape is None or len(seen.shape) != len(declared.shape):
        is_untouched = list(map(_row_shapes, before)) == list(map(_row_shapes, after))
        return replace(seen, shape=declared.shape) if is_untouched else seen
    stored = [shape for value in before for shape in _row_shapes(value)]
    shape = list(seen.shape)
    for axis, size in enumerate(seen.shape):
        is_cut = size is not None and any(own[axis] > size for own in stored)
        if declared.shape[axis] is None and not is_cut:
            shape[axis] = None
    return replace(seen, shape=tuple(shape))
