"""Suggest fields, a filter and transforms from a sample of rows. Each guess leaves a note that says so."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.cli.inspect import guesses
from lightning_latents.cli.inspect.fields import SampledField
from lightning_latents.dataset.select.expression import quote_name

Settings = dict[str, Any]  # the arguments of a `Field`

_FLIP = re.compile(r"(?P<plain>.+)_flip(ped)?")
_LABEL_SEQUENCE = re.compile(r"label|target|(?<![a-z])tags?(?![a-z])", re.IGNORECASE)
_TOKEN_IDS = re.compile(r"(token|input)_ids|tokens")
_AXES_OF_PICTURE = 3
_IGNORED_LABEL = -100  # torch's losses pass over it
# Beyond this share of rows with no value, the field goes and not the rows.
_MOST_MISSING = 0.25


class Suggestion:
    """The settings that suit the sampled fields, as plain values for YAML.

    `failed` maps each stored field that a trial run could not read to the reason. Such a field is left out.
    """

    def __init__(
        self,
        sampled: Mapping[str, SampledField],
        failed: Mapping[str, str],
        *,
        first_key: str,
        is_token_stream: bool,
        allow_pickle: bool,
    ) -> None:
        self._sampled = sampled
        self._failed = failed
        self._first_key = first_key
        self._is_token_stream = is_token_stream
        self._allow_pickle = allow_pickle
        self._not_empty: list[str] = []
        self._not_missing: list[str] = []
        self.fields: dict[str, Any] = {}
        self.bucket_by: str | None = None
        self.posteriors: list[dict[str, str]] = []  # the arguments of each `SamplePosterior`
        self.notes: list[str] = []

        for field in sampled.values():
            if field.stored.by_default:
                self._consider(field)
        if not self.fields:
            self._add_media()
        self._pair_flips()
        self._add_folder_label()
        self._mention_flatten()

    @property
    def fields_argument(self) -> dict[str, Any] | list[str] | None:
        """`fields` in its shortest form. None if that is what a source reads by default."""
        if any(self.fields.values()):
            return self.fields
        defaults = [name for name, field in self._sampled.items() if field.stored.by_default]
        return None if list(self.fields) == defaults else list(self.fields)

    @property
    def where(self) -> str | None:
        conditions = [f"{quote_name(name)} is not None" for name in self._not_missing]
        conditions += [f"size({quote_name(self._sampled[name].column or name)}) > 0" for name in self._not_empty]
        return " and ".join(dict.fromkeys(conditions)) or None

    def passing(self, sampled_rows: Ints) -> Ints:
        """Those of the sampled rows that `where` keeps."""
        passes = np.ones(len(sampled_rows), bool)
        for name in self._not_missing:
            passes &= ~np.array(self._sampled[name].missing)
        for name in self._not_empty:
            passes &= np.array(self._sampled[name].sizes) > 0
        return sampled_rows[passes]

    def _consider(self, field: SampledField) -> None:
        reason = self._why_unreadable(field) or self._why_unwanted(field)
        if reason:
            self.notes.append(f"{field.name!r} is left out: {reason}")
        else:
            self._add(field, self._settings(field))

    def _add(self, field: SampledField, settings: Settings) -> None:
        self.fields[field.name] = (field.settings | settings) or None
        if "root" in field.settings:
            self.notes.append(f"{field.column!r} names files outside the table's folder, which `root` allows.")
        if field.stored.has_missing or any(field.missing):
            (self._not_empty if field.column else self._not_missing).append(field.name)
            self.notes.append(f"Some rows have no value for {field.name!r}, and `where` leaves those rows out.")

    def _why_unreadable(self, field: SampledField) -> str | None:
        if field.stored.pickled and not self._allow_pickle:
            return "it is pickled. Set allow_pickle if you trust these files."
        return field.problem or self._failed.get(field.name)

    def _why_unwanted(self, field: SampledField) -> str | None:
        missing = sum(field.missing)
        if missing > _MOST_MISSING * len(field.missing):
            where = f"size({quote_name(field.column)}) > 0" if field.column else f"{quote_name(field.name)} is not None"
            return (
                f"{missing} of the {len(field.missing)} sampled rows have no value for it. "
                f"To read the others, add it to `fields`, with `where: {where}`."
            )
        if field.stored.kind != "bytes":
            return None
        if not field.values:
            return "it is empty in the sampled rows."
        if guesses.is_media(field):
            return "it holds encoded media."
        twin = self._other_resolution(field.name)
        return f"it is another resolution of {twin!r}." if twin else None

    def _other_resolution(self, name: str) -> str | None:
        """A field that is already chosen, and differs from this one only in a resolution at the end of its name."""
        own = guesses.RESOLUTION.fullmatch(name)
        for other in filter(None, map(guesses.RESOLUTION.fullmatch, self.fields)):
            if own and other["stem"] == own["stem"]:
                return other.string
        return None

    def _settings(self, field: SampledField) -> Settings:
        if field.stored.kind == "bytes":
            return self._bytes_settings(field)
        if field.stored.kind == "array":
            self._add_posterior(field)
            return self._array_settings(field)
        if field.stored.kind == "text" and re.search("label|class", field.name) and guesses.holds_numerals(field):
            return {"cast": "int64"}
        return {}

    def _bytes_settings(self, field: SampledField) -> Settings:
        dtype = guesses.guess_dtype(field)
        if dtype is None:
            self.notes.append(f"{field.name!r} stays raw bytes. If it holds an array, declare its dtype and shape.")
            return {}
        if 0 in field.sizes:
            self._not_empty.append(field.name)
        self.notes.append(
            f"The file records no dtype or shape for {field.name!r}. These are guessed from its values and size: "
            "check them against the code that wrote it."
        )
        has_one_size = len(set(field.sizes) - {0}) == 1
        shape = guesses.guess_shape(field.name, len(field.numbers(dtype))) if has_one_size else None
        return {"dtype": dtype, "shape": shape} if shape else {"dtype": dtype}

    def _array_settings(self, field: SampledField) -> Settings:
        shape = field.shape
        dtype = str(field.stored.dtype)
        if shape is None:
            return {}
        # Pictures and clips are bucketed, even if the sampled ones happen to agree.
        if field.column and len(shape) >= _AXES_OF_PICTURE and (None in shape or not self.bucket_by):
            self.bucket_by = self.bucket_by or field.name
            return {}
        if shape.count(None) == 1 and not self._has_stored_mask(field.name):
            return self._padding(field, shape.index(None))
        if None in shape:
            self.bucket_by = self.bucket_by or field.name
            return {}

        if field.name == "tokens" and "int" in dtype and dtype != "int64":
            if self._is_token_stream:
                self.notes.append(f"The tokens are read as {dtype}. For a raw file of another type, declare its dtype.")
            return {"cast": "int64"}
        is_batch_of_one = shape[:1] == [1] and (len(shape) == 1 or len(shape) > 3)
        if is_batch_of_one and not field.column:
            return {"shape": shape[1:]}
        if dtype in ("uint8", "int8") and len(shape) == 1:
            return self._flat_bytes_settings(field, shape[0] or 0)
        return {}

    def _has_stored_mask(self, name: str) -> bool:
        """Whether a field is one of a pair such as `text` and `text_mask`. Padding would add that name again."""
        is_mask_of_pair = name.endswith("_mask") and name.removesuffix("_mask") in self._sampled
        return is_mask_of_pair or f"{name}_mask" in self._sampled

    def _padding(self, field: SampledField, axis: int) -> Settings:
        settings: Settings = {}
        pad: Settings = {"length": "longest"}
        if axis:
            pad["axis"] = axis
        is_label = _LABEL_SEQUENCE.search(field.name) and "mask" not in field.name
        if is_label and "int" in str(field.stored.dtype):
            pad["value"] = _IGNORED_LABEL
            if field.stored.dtype != "int64":
                settings["cast"] = "int64"
            self.notes.append(f"{field.name!r} is padded with {_IGNORED_LABEL}, which torch's cross-entropy ignores.")
        return settings | {"pad": pad if len(pad) > 1 else "longest"}

    def _flat_bytes_settings(self, field: SampledField, length: int) -> Settings:
        shape = guesses.guess_shape(field.name, length)
        if not shape:
            return {}
        self.notes.append(
            f"{field.name!r} is flat {field.stored.dtype}, so its shape is a guess. If it is quantised, add a "
            "Normalize with the offset and the scale of the code that wrote it."
        )
        return {"shape": shape}

    def _add_posterior(self, field: SampledField) -> None:
        spread = guesses.guess_spread(field, self._first_key)
        if spread and not _FLIP.fullmatch(field.name):
            self.posteriors.append({"field": field.name, "spread": spread})

    def _add_media(self) -> None:
        """Where there is nothing else to read, images and the like are read as their bytes."""
        for name, field in self._sampled.items():
            is_offered = field.stored.kind == "bytes" and field.values
            if is_offered and not self._why_unreadable(field):
                self.notes = [note for note in self.notes if not note.startswith(f"{name!r} is left out")]
                self.notes.append(f"{name!r} is read as bytes, since no field holds numbers. Decode it in a transform.")
                self._add(field, {})

    def _pair_flips(self) -> None:
        """A field and its flipped twin become one `Choice`."""
        for match in filter(None, map(_FLIP.fullmatch, list(self.fields))):
            names = [match["plain"], match.string]
            if names[0] not in self.fields:
                continue
            options = [{"name": name} | (self.fields[name] or {}) for name in names]
            if options[0] | {"name": None} != options[1] | {"name": None}:
                continue
            plain, flipped = (self._sampled[name] for name in names)
            if plain.stored != flipped.stored or plain.sizes != flipped.sizes:
                continue
            del self.fields[flipped.name]
            shortest = [option if len(option) > 1 else option["name"] for option in options]
            self.fields[plain.name] = {"options": shortest, "group": "flip"}
            if self.bucket_by == flipped.name:
                self.bucket_by = plain.name

    def _mention_flatten(self) -> None:
        """Activations come as a vector for each of a row's token ids."""
        shapes = {name: self._sampled[name].shape or [] for name in self.fields if name in self._sampled}
        lengths = [shape for name, shape in shapes.items() if _TOKEN_IDS.fullmatch(name) and None not in shape]
        vectors = [name for name, shape in shapes.items() if len(shape) == 2 and shape[:1] in lengths]
        if vectors:
            self.notes.append(f"{vectors[0]!r} has a vector for each token. To shuffle those, add `flatten: true`.")

    def _add_folder_label(self) -> None:
        folders = self._sampled.get("_folder")
        has_label = any(re.search("label|class|cls", name) for name in self.fields)
        if self.fields and folders and folders.values and not has_label and "_folder_index" in self._sampled:
            self.fields["label"] = "_folder_index"
            self.notes.append("'label' numbers the folders in sorted order, as torchvision's ImageFolder does.")
