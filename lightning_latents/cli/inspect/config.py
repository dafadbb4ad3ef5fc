"""Suggest fields, a filter and transforms from a sample of rows. Each guess leaves a note that says so."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_latents.cli.inspect.fields import Sampled
from lightning_latents.dataset.select.expression import quote_name

_CLIP_TOKENS = 77
_VAE_STRIDE = 8
_USUAL_CHANNELS = (4, 8, 32)
_MEDIA = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"fLaC", b"ID3")
_FLIP = re.compile(r"(.+)_flip(ped)?")
_RESOLUTION = re.compile(r"(.+)_([0-9]{3,4})")
# In powers of two. A bell curve has 1.6; bytes read as the wrong float have far more or far less.
_SPREAD = (0.5, 4.0)


class Suggestion:
    """`fields` is ready for YAML. `filled` are the stored fields whose empty rows must be left out."""

    def __init__(self, sampled: Mapping[str, Sampled], first_key: str, format: str, allow_pickle: bool) -> None:
        self._sampled, self._first_key, self._is_tokens = sampled, first_key, format == "tokens"
        self.fields: dict[str, Any] = {}
        self.filled: list[str] = []
        self.bucket_by: str | None = None
        self.transforms: list[dict[str, Any]] = []
        self.notes: list[str] = []
        for name, field in sampled.items():
            if field.stored.by_default and (reason := self._why_not(field, allow_pickle)):
                self.notes.append(f"{name!r} is left out: {reason}")
            elif field.stored.by_default:
                self._add(field)
        self._pair_flips()
        self._add_folder_label()
        self.is_default = not any(self.fields.values()) and list(self.fields) == [
            name for name, field in sampled.items() if field.stored.by_default
        ]

    @property
    def where(self) -> str | None:
        return " and ".join(f"size({quote_name(name)}) > 0" for name in self.filled) or None

    def _why_not(self, field: Sampled, allow_pickle: bool) -> str | None:
        if field.problem:
            return field.problem
        if field.stored.pickled and not allow_pickle:
            return "it is pickled. Set allow_pickle if you trust these files."
        if field.stored.kind != "bytes":
            return None
        if not field.values:
            return "it is empty in the sampled rows."
        if field.values[0].startswith(_MEDIA):
            return "it holds encoded media."
        if match := _RESOLUTION.fullmatch(field.name):
            twins = (other for other in self.fields if (found := _RESOLUTION.fullmatch(other)) and found[1] == match[1])
            if twin := next(twins, None):
                return f"it is another resolution of {twin!r}."
        return None

    def _add(self, field: Sampled) -> None:
        settings: dict[str, Any] = {}
        if field.stored.kind == "bytes":
            settings = self._declare_bytes(field)
        elif field.stored.kind == "array":
            settings = self._declare_array(field)
        elif field.stored.kind == "text" and re.search("label|class", field.name) and _are_numerals(field.values):
            settings = {"cast": "int64"}
        self.fields[field.name] = settings or None

    def _declare_bytes(self, field: Sampled) -> dict[str, Any]:
        dtype = _guess_dtype(field)
        if dtype is None:
            self.notes.append(f"{field.name!r} stays raw bytes. If it holds an array, declare its dtype and shape.")
            return {}
        sizes = set(field.sizes) - {0}
        if 0 in field.sizes:
            self.filled.append(field.name)
        settings: dict[str, Any] = {"dtype": dtype}
        if len(sizes) == 1 and (shape := _guess_shape(field.name, len(field.numbers(dtype)))):
            settings["shape"] = shape
        self.notes.append(
            f"The file records no dtype or shape for {field.name!r}. These are guessed from its values and size: "
            "check them against the code that wrote it."
        )
        return settings

    def _declare_array(self, field: Sampled) -> dict[str, Any]:
        name, shape, dtype = field.name, field.shape, str(field.stored.dtype)
        self._add_posterior(field)
        if shape is None:
            return {}
        if shape.count(None) == 1 and "_mask" not in name and f"{name}_mask" not in self._sampled:
            axis = shape.index(None)
            return {"pad": {"length": "longest", "axis": axis} if axis else "longest"}
        if None in shape:
            self.bucket_by = self.bucket_by or name
            return {}
        if name == "tokens" and dtype != "int64" and "int" in dtype:
            if self._is_tokens:
                self.notes.append(f"The tokens are read as {dtype}. For a raw file of another type, declare its dtype.")
            return {"cast": "int64"}
        if shape[:1] == [1] and (len(shape) == 1 or len(shape) > 3):
            return {"shape": shape[1:]}
        if dtype in ("uint8", "int8") and len(shape) == 1 and (guess := _guess_shape(name, shape[0] or 0)):
            self.notes.append(
                f"{name!r} is flat {dtype}, so its shape is a guess. If it is quantised, add a Normalize with the "
                "offset and the scale of the code that wrote it."
            )
            return {"shape": guess}
        return {}

    def _add_posterior(self, field: Sampled) -> None:
        """By name only. The sign of the second half then tells a standard deviation from a log-variance."""
        numbers, shape = field.numbers(str(field.stored.dtype)), field.shape or []
        is_named = re.search(r"moments|mean.std", field.name) or "mean-std" in self._first_key
        is_even = len(shape) == 3 and (shape[0] or 1) % 2 == 0
        if is_named and is_even and len(numbers) and not _FLIP.fullmatch(field.name):
            spread = "std" if numbers[len(numbers) // 2 :].min() >= 0 else "logvar"
            arguments = {"field": field.name, "spread": spread}
            self.transforms.append(
                {"class_path": "lightning_latents.transforms.SamplePosterior", "init_args": arguments}
            )
            self.notes.append(
                f"{field.name!r} looks like a mean and a {spread}, joined on the channels. "
                "Add a Normalize after SamplePosterior for your encoder's scale."
            )

    def _pair_flips(self) -> None:
        for name in list(self.fields):
            match = _FLIP.fullmatch(name)
            if not match or match[1] not in self.fields or self.fields[match[1]] != self.fields[name]:
                continue
            plain, flipped = self._sampled[match[1]], self._sampled[name]
            if (plain.stored, plain.sizes) == (flipped.stored, flipped.sizes):
                settings = self.fields.pop(name)
                options = [{"name": own, **settings} if settings else own for own in (plain.name, name)]
                self.fields[plain.name] = {"options": options, "group": "flip"}

    def _add_folder_label(self) -> None:
        folders = self._sampled.get("_folder")
        has_label = any(re.search("label|class|cls", name) for name in self.fields)
        if folders and folders.values and not has_label and "_folder_index" in self._sampled:
            self.fields["label"] = "_folder_index"
            self.notes.append("'label' numbers the folders in sorted order, as torchvision's ImageFolder does.")


def _are_numerals(values: list[bytes]) -> bool:
    return bool(values) and all(re.fullmatch(rb"-?(0|[1-9][0-9]{0,17})", value) for value in values)


def _guess_dtype(field: Sampled) -> str | None:
    if "mask" in field.name and field.numbers("uint8").max() == 1:
        return "bool"
    halves = field.numbers("uint16")
    # Two bfloat16 values also read as one likely float32, and a float32 made from bfloat16 has a zero between each.
    for dtype in ("bfloat16", "float32", "float16")[not halves[::2].any() :]:
        numbers = field.numbers(dtype)
        sizes = np.abs(numbers[numbers != 0])
        if len(sizes) > 1 and sizes.max() < 1e5 and _SPREAD[0] < np.log2(sizes).std() < _SPREAD[1]:
            return dtype
    return None


def _guess_shape(name: str, count: int) -> list[int] | None:
    if count > _CLIP_TOKENS and count % _CLIP_TOKENS == 0:
        return [_CLIP_TOKENS, count // _CLIP_TOKENS]
    if not re.search("latent|vae", name) or re.search("caption|text", name):
        return None
    sides = [int(match[2]) // _VAE_STRIDE] if (match := _RESOLUTION.fullmatch(name)) else []
    sides += [side for channels in _USUAL_CHANNELS if (side := math.isqrt(count // channels)) ** 2 * channels == count]
    return next(([count // side**2, side, side] for side in sides if side and count % side**2 == 0), None)
