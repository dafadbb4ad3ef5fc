"""`DropCondition`: condition dropout, for classifier-free guidance."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from lightning_latents.config import Pack, Pad
from lightning_latents.config.values import number, plain
from lightning_latents.errors import examples, suggest, warn
from lightning_latents.transforms.base import Batch, Constant, Transform, movable, viewed_as
from lightning_latents.transforms.noise import keyed_rand
from lightning_latents.transforms.padded_nulls import Tensors, find_masks, pad_nulls, stretched_fields


class DropCondition(Transform):
    """Condition dropout: in a share of the rows, replace a group of fields with their nulls. Evaluation drops nothing.

    A null is what stands for "no condition", such as an extra class or the embedding of the empty prompt. It is
    broadcast to the shape of a row. Along the axis of a mask it is padded instead, as a stored row would be.

    Args:
        fields: A field, or several that are dropped together, such as an embedding and its mask.
        p: The chance that a row's fields are dropped.
        value: The null: a number, a string or a row's tensor, or a mapping of fields to these. By default zeros, or "".
        stored: A .safetensors or .npz file with nulls under their fields' names, or a .npy file with the first field's.
        indicator: The name of a bool field to add, which is true in the dropped rows.
        stream: The name that the draw is keyed on; by default the first field's.
    """

    def __init__(
        self,
        fields: Sequence[str | int] | str | int,
        *,
        p: float,
        value: str | Mapping[Any, str | Any] | Any = None,  # `str` keeps jsonargparse from reading "1000" as 1000
        stored: str | os.PathLike[str] | None = None,
        indicator: str | None = None,
        stream: str | None = None,
    ) -> None:
        self.fields = self._names(fields)
        self.p = number("p", p, zero=True, at_most=1)
        self.value = plain(value)
        self.stored = stored
        self.indicator = None if indicator is None else self._name(indicator)
        self.stream = self.fields[0] if stream is None else str(stream)
        self._nulls = {name: self._constant(name, null) for name, null in self._collect_nulls().items()}
        self._zero = Constant(torch.zeros(()))
        self._checked: set[tuple[str, torch.dtype]] = set()
        self._warned: set[str] = set()

    def __call__(
        self,
        batch: Batch,
        *,
        training: bool = True,
        _pads: Mapping[str, Pad] | None = None,
        _packs: Mapping[str, Pack] | None = None,
    ) -> dict[str, Any]:
        """A copy of the batch with the nulls in it. The loader tells in `_pads` how it padded each field."""
        self._refuse_packed(self.fields, _packs, "Put the null in with a per-row transform, which runs before packing.")
        columns = {name: self._get(batch, name) for name in self.fields}
        if self.indicator in batch:
            raise self._error(f"the batch already has a field {self.indicator!r}. Give indicator another name.")
        result = dict(batch)
        if not training and not self.indicator:
            return result

        draws = keyed_rand(self._seeds(batch, *self.fields), stream=f"DropCondition/{self.stream}")
        dropped = draws < (self.p if training else 0)
        if self.indicator:
            result[self.indicator] = dropped
        if not training:
            return result

        stacked = {}
        for name, values in columns.items():
            if isinstance(values, list):
                result[name] = self._drop_from_list(name, values, dropped)
            else:
                self._tensors(name, values)
                stacked[name] = values
        return result | self._drop_from_stacks(batch, stacked, dropped, _pads or {})

    def _drop_from_stacks(
        self, batch: Batch, columns: Tensors, dropped: torch.Tensor, pads: Mapping[str, Pad]
    ) -> Tensors:
        nulls = {name: self._null(name, values, values.dim() - 1) for name, values in columns.items()}
        for group in find_masks(batch, columns, pads):
            for name in stretched_fields(group, batch, nulls):
                self._warn_of_stretching(name, group.mask)
            mask_null = self._given_null(group.mask).values if group.mask in self.fields else None
            padded_nulls, padded_columns = pad_nulls(group, batch, nulls, mask_null)
            nulls = nulls | padded_nulls
            columns = columns | padded_columns

        result = {}
        for name, values in columns.items():
            self._check_shape(name, nulls[name], values.shape[1:])
            where = dropped.to(values.device).view(-1, *[1] * (values.dim() - 1))
            result[name] = viewed_as(torch.where(where, movable(nulls[name]), movable(values)), values.dtype)
        return result

    def _drop_from_list(self, name: str, rows: list[Any], dropped: torch.Tensor) -> list[Any]:
        pairs = zip(rows, dropped.tolist(), strict=True)
        return [self._null_row(name, row) if is_dropped else row for row, is_dropped in pairs]

    def _null_row(self, name: str, row: Any) -> Any:
        if isinstance(row, torch.Tensor):
            null = self._null(name, row, row.dim())
            if null.dim() == row.dim():  # a whole row keeps its own length
                return null.clone()
            self._check_shape(name, null, row.shape)
            return null.expand(row.shape).clone()
        text = self._nulls.get(name, "")
        if not isinstance(row, str) or not isinstance(text, str):
            raise self._error(
                f"field {name!r} holds {type(row).__name__}. Only tensors and strings can be dropped, and the null of "
                "a string is a string: give value as a mapping, with a null for each field."
            )
        return text

    def _null(self, name: str, like: torch.Tensor, rank: int) -> torch.Tensor:
        """The null for rows of this rank, with the dtype and the device of `like`."""
        given = self._nulls.get(name)
        if isinstance(given, str):
            self._nulls[name] = self._numeral(name, given, like.dtype)
        constant = self._given_null(name)
        if (name, like.dtype) not in self._checked:
            self._check_fit(name, constant.values, like.dtype)
            self._checked.add((name, like.dtype))
        null = constant.to(like.device, like.dtype)
        while null.dim() > rank and len(null) == 1:  # encoders save a batch of one
            null = null[0]
        return null

    def _given_null(self, name: str) -> Constant:
        null = self._nulls.get(name)
        return null if isinstance(null, Constant) else self._zero

    def _numeral(self, name: str, text: str, dtype: torch.dtype) -> Constant:
        """A number from the command line arrives as text."""
        try:
            return Constant(torch.from_numpy(np.array(json.loads(text))))
        except (TypeError, ValueError) as error:
            raise self._error(
                f"field {name!r} holds {dtype}, but its null is the string {text!r}. "
                "Give a number, or name a file with stored=."
            ) from error

    def _check_shape(self, name: str, null: torch.Tensor, row_shape: torch.Size) -> None:
        sizes = zip(reversed(null.shape), reversed(row_shape), strict=False)
        if null.dim() > len(row_shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise self._error(
                f"the null of field {name!r} has shape {tuple(self._given_null(name).values.shape)}, but its rows have "
                f"{tuple(row_shape)}. Store a null of that shape. A null of another length is padded only if the field "
                "has a mask, which Field(pad=) adds, and any null of that mask has the same length."
            )

    def _check_fit(self, name: str, null: torch.Tensor, dtype: torch.dtype) -> None:
        given = null.to(torch.complex128)
        if dtype.is_floating_point or dtype.is_complex:
            wrong = given.isfinite() & (given.abs() > torch.finfo(dtype).max)
        else:
            wrong = given != null.to(dtype).to(torch.complex128)
        if wrong.any():
            raise self._error(
                f"field {name!r} is {dtype}, which cannot hold the null {given[wrong][0].real.item():g}. "
                "Widen it with Field(cast=), or give value as a mapping, with a null for each field."
            )

    def _warn_of_stretching(self, name: str, mask: str) -> None:
        if name in self._warned:
            return
        self._warned.add(name)
        if name == mask:
            way_out = f"For that, give {mask!r} a null as long as the others. To repeat it, give a single number."
        else:
            way_out = (
                f"For that, list {mask!r} in fields, with the null [True]. "
                "To repeat it, give the null without that axis."
            )
        warn(
            f"DropCondition: the null of {name!r} has length 1 along the padded axis, and is repeated at every place. "
            f"It may instead mean one real place, and padding. {way_out}"
        )

    def _collect_nulls(self) -> dict[str, Any]:
        """The nulls of `stored` and of `value`, by field."""
        stored = {} if self.stored is None else self._load(Path(self.stored).expanduser())
        if isinstance(self.value, dict):
            given = {str(name): null for name, null in self.value.items()}
        elif self.value is not None:
            given = {name: self.value for name in self.fields if name not in stored}
        else:
            given = {}

        file = repr(str(self.stored))
        missing = [name for name in self.fields if name not in stored and name not in given]
        if self.stored is not None and missing:
            raise self._error(
                f"{file} has no null for {examples(missing)}. Store it under that name, or give it in value."
            )
        for name in given:
            if name not in self.fields:
                raise self._error(f"value names {name!r}, which is not among the fields. {suggest(name, self.fields)}")
            if name in stored:
                raise self._error(f"field {name!r} has a null in both value and {file}. Keep one.")
        return stored | given

    def _constant(self, name: str, null: Any) -> Constant | str:
        if isinstance(null, str):
            return null
        if isinstance(null, torch.Tensor):
            return Constant(null.detach().cpu().clone())
        try:
            return Constant(torch.from_numpy(np.array(null)))
        except (TypeError, ValueError) as error:
            raise self._error(f"the null of {name!r} must be a number, a string or a tensor, not {null!r}.") from error

    def _load(self, path: Path) -> dict[str, Any]:
        if path.suffix not in (".safetensors", ".npz", ".npy"):
            raise self._error(f"stored must be a .safetensors, .npz or .npy file, not {str(path)!r}.")
        try:
            content = load_file(path) if path.suffix == ".safetensors" else np.load(path, allow_pickle=False)
            found = dict(content) if isinstance(content, Mapping) else {self.fields[0]: content}
        except (OSError, ValueError, EOFError, SafetensorError, BadZipFile) as error:
            # NumPy takes any file without its header for a pickle.
            is_unknown = "pickled" in str(error)
            reason = "it does not start as NumPy's files do. Save it with np.save or np.savez." if is_unknown else error
            raise self._error(f"cannot read the nulls in {str(path)!r}: {reason}") from error
        if not found.keys() & set(self.fields):
            raise self._error(
                f"{str(path)!r} holds {examples(found)}, and none of {examples(self.fields)}. "
                "Store each null under its field's name."
            )
        return {name: found[name] for name in self.fields if name in found}
