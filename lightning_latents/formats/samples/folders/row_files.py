"""Read rows that are files.

A million files cannot stay mapped, so rows are copied with plain reads. Each file's header is read with its data: a
file that is written again in place cannot be misread through something cached.
"""

import mmap
import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import Blob, Memory, check_end, check_fits_memory, outermost
from lightning_latents.formats.arrays.stored import ENCODED, StoredArray
from lightning_latents.formats.base import Cells
from lightning_latents.formats.globs import only_match
from lightning_latents.formats.samples.values import extension_of, has_one_header, parser_for
from lightning_latents.storage.files.base import LocalFile
from lightning_latents.storage.memory.page_hints import reads_parts
from lightning_latents.storage.memory.spans import Spans

_ABSENT = (-1,)  # the form of a value that a row lacks
_READ_ONLY = os.O_RDONLY | os.O_NONBLOCK  # opening a pipe must not wait
_SMALLEST_MAPPED = 2**16


@dataclass(frozen=True)
class Home:
    """Which of a row's files holds a field, and under what name."""

    role: str
    name: str
    dtype: str | None  # None if opening saw no file that has it
    is_glob: bool = False

    def find(self, values: Mapping[str, StoredArray], path: str) -> StoredArray | None:
        name = only_match(self.name, values, path) if self.is_glob else self.name
        return None if name is None else values.get(name)


def read_rows(
    role: str, paths: Sequence[str], homes: Mapping[str, Home], read_size: int, allow_pickle: bool
) -> dict[str, Cells]:
    """These fields, from files of one role. A row with no such file has the path "".

    A file that is smaller than `read_size` is read in one call. The loop below is all the work that a row costs.
    """
    if reads_parts():
        read_size = min(read_size, _SMALLEST_MAPPED)
    parse = parser_for(extension_of(role), allow_pickle)
    outputs = [_Output(field, home) for field, home in homes.items()]
    can_reuse_places = has_one_header(role)
    last_size = -1
    last_header = b""
    last_places: list[tuple[_Output, slice, int]] = []
    for path in paths:
        if not path:
            for output in outputs:
                output.add(None, path)
            continue
        data = _read_start(path, read_size)
        if len(data) == last_size and data.startswith(last_header):
            view = memoryview(data)
            for output, place, form in last_places:
                output.data += view[place]
                output.forms.append(form)
            continue

        is_whole = len(data) < read_size
        blob: Blob = Memory(path, data) if is_whole else open_file(path)
        values = parse(blob)
        places = []
        for output in outputs:
            value = output.home.find(values, path)
            form = output.add(value, path)
            if can_reuse_places and value is not None:
                places.append((output, slice(value.offset, value.offset + value.size), form))
        if is_whole and len(places) == len(outputs) and _all_in_place(values, blob):
            last_size = len(data)
            last_header = data[: min(value.offset for value in values.values())]
            last_places = places
    return {output.field: output.cells() for output in outputs}


class _RowFile(LocalFile):
    """A file that is open for one read of its row. A checksum of its values would take longer than reading them."""

    largest_noted_read = 2**15


def open_file(path: str) -> LocalFile:
    try:
        return _RowFile(path, os.stat(path))
    except OSError as error:
        raise _unreadable(path, error) from error


def map_for_parts(value: StoredArray) -> Spans | None:
    """Where a large value lies in a map of its file, if only parts of it will be read."""
    file, start = outermost(value.file)
    if not reads_parts() or value.size < _SMALLEST_MAPPED or not isinstance(file, LocalFile):
        return None
    check_end(file.label, file.size, start + value.offset + value.size)
    file_map = file.map()
    file_map.advise(mmap.MADV_RANDOM)
    whole = Spans(np.array([file_map.address]), np.array([file_map.size]), (file_map,))
    return whole.narrow(start + value.offset, value.size)


class _Output:
    """One field of the rows read so far: their bytes, and the number of each row's *form*: its size and shape."""

    __slots__ = ("_form_numbers", "_mapped", "data", "field", "forms", "home")

    def __init__(self, field: str, home: Home) -> None:
        self.field = field
        self.home = home
        self.data = bytearray()
        self.forms = array("q")
        self._mapped: list[tuple[Ints | slice, Spans]] = []  # the values that are not in `data`, with their places
        self._form_numbers: dict[tuple[int, ...], int] = {}

    def add(self, value: StoredArray | None, path: str) -> int:
        """Add a row's value, or None if it lacks one. Returns the number of its form."""
        form: tuple[int, ...] = _ABSENT
        if value is not None:
            if self.home.dtype is None:
                raise LatentsError(
                    f"{path} holds {self.field!r}, which the files that were looked into at opening lack. Declare it "
                    f"with Field(dtype={value.dtype!r}, shape={value.shape}) beside its default."
                )
            if value.dtype != self.home.dtype:
                raise LatentsError(
                    f"{self.field!r} is {value.dtype} in {path}, but {self.home.dtype} in other files. "
                    "Save all rows in one dtype, or leave that one out with exclude=. "
                    "If it is another field of a row, name the files like 7.latent.npy and 7.label.npy, or use join=."
                )
            form = (self._hold(value, path), *(value.value_shape or ()))
        number = self._form_numbers.setdefault(form, len(self._form_numbers))
        self.forms.append(number)
        return number

    def cells(self) -> Cells:
        width = max(map(len, self._form_numbers))
        known = np.array([form + (-1,) * (width - len(form)) for form in self._form_numbers], np.int64)
        forms = known[np.array(self.forms)]
        sizes = np.maximum(forms[:, 0], 0)
        missing = forms[:, 0] < 0 if _ABSENT in self._form_numbers else None
        for place, _ in self._mapped:
            sizes[place] = 0
        spans = Spans.within(self.data, np.cumsum(sizes) - sizes, sizes)
        if self._mapped:
            spans = Spans.merge(len(sizes), [(slice(None), spans), *self._mapped])
        return Cells(spans, forms[:, 1:], missing)

    def _hold(self, value: StoredArray, path: str) -> int:
        """Keep the next row's bytes. Returns how many they are."""
        mapped = map_for_parts(value)
        if mapped:
            self._mapped.append((np.array([len(self.forms)]), mapped))
            return value.size
        check_fits_memory(path, value.size)
        data = value.read()
        self.data += data
        return len(data)


def _all_in_place(values: Mapping[str, StoredArray], blob: Blob) -> bool:
    return all(value.file is blob and value.dtype not in ENCODED for value in values.values())


def _read_start(path: str, size: int) -> bytes:
    try:
        descriptor = os.open(path, _READ_ONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: str, error: OSError) -> LatentsError:
    return LatentsError(f"Cannot read {path}: {error.strerror}. Restore it, or open the folder again without it.")
