"""How stored values become the fields of a batch."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from lightning_latents.config.values import (
    as_config,
    as_list,
    build,
    flag,
    is_list,
    number,
    one_of,
    settle,
    short_repr,
    whole,
)
from lightning_latents.dtypes import dtype_name
from lightning_latents.errors import LatentsError, examples


@dataclass(frozen=True)
class Pad:
    """How rows of uneven length are padded into one tensor. Give it as `Field(pad=)`.

    The batch also gets `<field>_mask`, which is true where the data is real.

    Args:
        length: The length to pad to, "longest" for that of the batch's longest row, or "bucket" for the upper bound of
            its range in `Buckets(edges=)`.
        axis: The axis of a row to pad, counted without the batch's. It may be negative.
        side: Whether the padding comes after the data ("right") or before it ("left").
        value: The number that fills the padding.
        truncate: Keep only the start of a row that is too long. Without this, such a row is an error.
        multiple: Round "longest" up to a multiple of this.
        mask: Another name for the mask, such as "attention_mask", or false for no mask.
    """

    length: int | Literal["longest", "bucket"]
    _: KW_ONLY
    axis: int = 0
    side: Literal["right", "left"] = "right"
    value: int | float = 0
    truncate: bool = False
    multiple: int = 1
    mask: bool | str = True

    def __post_init__(self) -> None:
        if self.length not in ("longest", "bucket"):
            settle(self, length=whole("pad length (unless 'longest' or 'bucket')", self.length))
        settle(self, multiple=whole("pad multiple", self.multiple))
        if self.multiple > 1 and self.length != "longest":
            raise LatentsError(
                f'Pad(multiple={self.multiple}) rounds up "longest", but the length is {self.length!r}. Remove one.'
            )
        if not isinstance(self.mask, bool | str) or self.mask == "":
            raise LatentsError(f"Pad(mask=) must be a name, true or false, not {self.mask!r}.")
        if not isinstance(self.value, Real):
            raise LatentsError(f"The pad value must be a number, not {self.value!r}.")
        one_of("pad side", self.side, ["right", "left"])
        settle(self, axis=whole("pad axis", self.axis, None), truncate=flag("truncate", self.truncate))

    def __repr__(self) -> str:
        return short_repr(self)


@dataclass(frozen=True)
class Crop:
    """A part of each row, drawn before the row is read, so that only its bytes are. Give it as `Field(crop=)`.

    Each row draws anew in each pass. Evaluation takes the middle or, if `scattered`, evenly spaced steps.

    Args:
        length: How many steps of the axis to take. A row that has fewer is taken whole.
        axis: The axis of a row to crop, counted without the batch's. It may be negative.
        scattered: Take a subset of the steps, in their stored order, and not a window.
        group: A name. Crops with the same group take the same part, and their lengths give the fields' rates: 50 frames
            of video go with 32,000 samples of sound.
    """

    length: int
    _: KW_ONLY
    axis: int = 0
    scattered: bool = False
    group: str | None = None

    def __post_init__(self) -> None:
        settle(
            self,
            length=whole("crop length", self.length),
            axis=whole("crop axis", self.axis, None),
            scattered=flag("scattered", self.scattered),
        )

    def __repr__(self) -> str:
        return short_repr(self)


@dataclass(frozen=True)
class Field:
    """How one field of the batch is made from what is stored. Give it in `Source(fields=)`.

    For example, `fields={"latent": Field("z", dtype="float16", shape=(4, 32, 32))}` reads the raw bytes that are
    stored as `z` into the tensor `latent`. The settings apply in the order of the arguments.

    Args:
        name: The stored name, or a glob that matches one in each row. By default it is the name in the batch. A list
            stacks scalar columns into a vector.
        load: The cell holds a whole "npy", "pt" or "safetensors" file, or with "path" names one. Where a file has
            several arrays, `name` is "column.array".
        root: With load="path", the folder in which the files must lie, and where relative paths start. By default it is
            the table's.
        classes: Turn labels into numbers: a list of the labels, or true for all stored ones in sorted order.
        dtype: Read the stored bytes as this dtype, without converting them.
        shape: Reshape each row. One dimension may be -1. A string names the field that holds each row's shape.
        cast: Convert the values to this dtype.
        crop: Read only a drawn part of each row: a length, or a `Crop`.
        pad: Pad the rows into one tensor: "longest", "bucket", a length, or a `Pad`.
        uneven: Give a list of tensors, since rows differ in shape. It is needed only if the few rows that are sampled
            at opening happen to agree.
        default: The number or text that fills the field where a source or a row lacks it. The batch also gets the bool
            `<field>_present`.
    """

    name: Sequence[str | int] | str | int | None = None
    _: KW_ONLY
    load: Literal["npy", "pt", "safetensors", "path"] | None = None
    root: str | Path | None = None
    classes: Sequence[str | int] | bool | None = None
    dtype: str | None = None
    shape: Sequence[int] | str | None = None
    cast: str | None = None
    crop: Crop | int | None = None
    pad: Pad | int | Literal["longest", "bucket"] | None = None
    uneven: bool = False
    default: bool | int | float | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.default, Real | str | None):
            raise LatentsError(f"default must be one number or a string, not {self.default!r}.")
        one_of("load", self.load, ["npy", "pt", "safetensors", "path", None])
        if self.root is not None and (self.load != "path" or not isinstance(self.root, str | Path)):
            raise LatentsError(f'root={self.root!r} must be a folder, and goes with load="path".')
        if self.classes and (self.load or self.dtype):
            raise LatentsError("classes= numbers labels as they are stored, so it goes with neither load= nor dtype=.")
        needs_one_name = self.default is not None or self.load or self.classes or isinstance(self.shape, str)
        if needs_one_name and is_list(self.name):
            raise LatentsError(
                "default, load, classes and a shape from a column are for one stored field, and not for a list of "
                "columns. Give each its own Field."
            )
        settle(
            self,
            name=_stored_names(self.name),
            dtype=None if self.dtype is None else dtype_name(self.dtype),
            classes=_classes(self.classes),
            shape=_shape(self.shape),
            crop=None if self.crop is None else as_config(Crop, self.crop),
            cast=None if self.cast is None else dtype_name(self.cast),
            pad=None if self.pad is None else as_config(Pad, self.pad),
            uneven=flag("uneven", self.uneven),
        )

    def __repr__(self) -> str:
        return short_repr(self)


@dataclass(frozen=True)
class Choice:
    """A field that is drawn from several stored variants, such as flips or captions. Give it in `Source(fields=)`.

    Each row draws anew in each pass, and only the drawn variant is read. Evaluation takes the first.

    Args:
        options: The stored fields to draw from, as names or `Field`s. With `axis`, the one field that holds them all.
        axis: The axis of a row along which the variants lie.
        weights: The share of each variant. By default they are equal.
        group: A name. Choices with the same group share one draw, as an embedding and its mask must.
    """

    options: Sequence[Field | str | int] | Field | str | int
    _: KW_ONLY
    axis: int | None = None
    weights: Sequence[float] | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        options = tuple(map(_field, as_list(self.options)))
        if self.axis is not None:
            settle(self, axis=whole("Choice axis", self.axis, None))
            if len(options) != 1:
                raise LatentsError(f"A Choice along an axis takes one field, not {len(options)}.")
        elif len(options) < 2:
            raise LatentsError("A Choice needs several fields to draw from, or one field and axis=.")
        if any(option.default is not None for option in options):
            raise LatentsError("The options of a Choice cannot have a default. Give such a field on its own.")
        if len({option.crop for option in options}) > 1:
            raise LatentsError("The options of a Choice differ in their crop. Give them all the same.")
        settle(self, options=options)
        if self.weights is not None:
            settle(self, weights=_weights(self.weights, len(options) if self.axis is None else None))

    def __repr__(self) -> str:
        return short_repr(self)


FieldsArgument = Mapping[str | int, Field | Choice | Sequence[str | int] | str | int | None] | Sequence[str | int]


def as_fields(fields: Any) -> dict[str, Field | Choice] | None:
    """Normalise `fields=` to output name -> `Field` or `Choice`."""
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        fields = dict.fromkeys(map(field_name, as_list(fields)))
    if not fields:
        raise LatentsError("fields is empty. Name at least one field, or leave it out to read them all.")
    return {field_name(name): _field_or_choice(value) for name, value in fields.items()}


def declared_names(fields: Any) -> Iterator[tuple[str, Field]]:
    """Each stored name in a normalised `fields=`, with what it says about it."""
    for output, field in (fields or {}).items():
        options = [field] if isinstance(field, Field) else field.options
        for option in options:
            for name in as_list(option.name):
                yield (output if name is None else name), option


def field_names(setting: str, given: Any) -> tuple[str, ...]:
    """Normalise a setting that names one field or several."""
    names = tuple(map(field_name, as_list(given)))
    if not names or len(set(names)) < len(names):
        raise LatentsError(f"{setting} must name at least one field, and each only once, not {list(names)}.")
    return names


def _field_or_choice(value: Any) -> Field | Choice:
    if isinstance(value, Choice):
        return value
    if isinstance(value, Mapping) and "options" in value:
        return build(Choice, value)
    return _field(value)


def _field(value: Any) -> Field:
    return as_config(Field, value)


def _weights(given: Any, options: int | None) -> tuple[float, ...]:
    """The weights of a `Choice`. `options` is None if only the data tells how many there are."""
    if not is_list(given):
        raise LatentsError(f"Choice weights must be a list of numbers, not {given!r}.")
    weights = tuple(number("A Choice weight", weight, zero=True) for weight in given)
    if not any(weights):
        raise LatentsError(f"Choice weights must not all be zero: {list(weights)}.")
    if options not in (None, len(weights)):
        raise LatentsError(f"A Choice has {options} options but {len(weights)} weights. Give one for each.")
    return weights


def field_name(name: object) -> str:
    if isinstance(name, bool) or not isinstance(name, str | Integral):
        raise LatentsError(f"A field name must be a string or a whole number, not {name!r}. In YAML, quote it.")
    return str(name)


def _stored_names(name: Any) -> tuple[str, ...] | str | None:
    if not is_list(name):
        return None if name is None else field_name(name)
    if not name:
        raise LatentsError("A Field's list of columns to stack is empty.")
    return tuple(map(field_name, name))


def _classes(classes: Any) -> tuple[str, ...] | bool | None:
    if classes is None or isinstance(classes, bool):
        return classes or None
    if not is_list(classes) or not classes:
        raise LatentsError(f"classes must be a list of labels, or true, not {classes!r}.")
    labels = tuple(map(str, classes))
    repeated = [label for label, count in Counter(labels).items() if count > 1]
    if repeated:
        raise LatentsError(f"classes lists {examples(repeated)} more than once. List each label once.")
    return labels


def _shape(shape: Any) -> tuple[int, ...] | str | None:
    if shape is None or isinstance(shape, str):
        return shape
    sizes = tuple(whole("A dimension of shape", size, -1) for size in as_list(shape))
    if sizes.count(-1) > 1 or (-1 in sizes and 0 in sizes):
        raise LatentsError(f"shape {sizes} is ambiguous: it may hold one -1, and then no 0.")
    return sizes
