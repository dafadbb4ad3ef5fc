"""What files of arrays would be in each layout, and the warning if the one that was chosen is a guess."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.layouts import hints
from lightning_latents.formats.arrays.layouts.hints import Arrays, are_alike, batch_in, common_length
from lightning_latents.formats.base import FileLayout
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.names import OWN_SOURCES, last_part
from lightning_latents.formats.samples.naming import has_prefixes

HOW_NAMES_COMBINE = (
    'If several files make one row, set layout="samples", and either name them like 7.latent.npy and 7.label.npy, or '
    "give one folder as the path and the others as join=. If files with different names are shards of one field, name "
    "them like latent_shard0.npy and latent_shard1.npy."
)


@dataclass(frozen=True)
class Readings:
    """What some files would be in each layout, as far as a few of their headers tell."""

    files: ChosenFiles
    probes: Sequence[Arrays]  # the arrays of some of the shards that the stacked layout would have
    shard_count: int  # 0 if the names form no shards. Each probe is then one file.

    def doubt(self, chosen: FileLayout) -> str | None:
        """A warning, unless the files or the fields that the source names rule out other rows."""
        wanted = [name for name in self.files.wanted() if name in self.probes[0]]
        if wanted and chosen == "stacked" and self.shard_count == 1:
            return None  # As rows, the arrays would not have these names.
        readings = self._with_only(wanted) if wanted and self._files_per_shard() == 1 else self
        if readings._fits_both(chosen):
            reading = "stacked arrays" if chosen == "stacked" else "a row per file"
            return f"{self.files.location.label} is read as {reading}, which is a guess. {readings._describe()}"
        if chosen == "stacked" and not wanted and self._may_be_sets():
            return self._describe_sets()
        return None

    def undecided(self) -> LatentsError:
        return LatentsError(f"{self.files.location.label} can be read in two ways. {self._describe()}")

    def has_twins(self) -> bool:
        """Whether several series pair up, like `x/7.npy` and `y/7.npy`, which layout="samples" would not combine."""
        if self._files_per_shard() == 1 or has_prefixes(self.files.stems):
            return False
        return self.shard_count > 1 or not are_alike(self.probes[0])

    def _with_only(self, names: Collection[str]) -> "Readings":
        probes = [{name: arrays[name] for name in names if name in arrays} for arrays in self.probes]
        return replace(self, probes=probes)

    def _fits_both(self, chosen: FileLayout) -> bool:
        first = self.probes[0]
        if chosen == "samples":
            if self.has_twins() or self._has_twin_folders():
                return True
            return not hints.are_single(self.probes) if self.shard_count == 1 else any(map(batch_in, self.probes))
        if self.shard_count == 1:
            return self._may_be_sets() or (len(first) > 1 and are_alike(first))
        are_numbered = hints.number_shards(self.files.stems, set(self.files.patterns))
        if are_numbered and not hints.are_images_or_vectors(self.probes):
            return False
        return any(map(batch_in, self.probes))

    def _may_be_sets(self) -> bool:
        """Whether series such as `coco/shard_0.npy` and `laion/shard_0.npy` may hold different rows."""
        return self._files_per_shard() > 1 and hints.kinds_repeat(self.probes[0])

    def _files_per_shard(self) -> int:
        return len(self.files.names) // self.shard_count if self.shard_count else 1

    def _has_twin_folders(self) -> bool:
        """Whether folders of bare arrays that form no one series all hold the same names."""
        names = self.files.names
        if len(names) == self.shard_count:
            return False
        parts = [name.partition("/") for name in names]
        folders = {folder for folder, _, _ in parts}
        inner_names = {inner for _, _, inner in parts}
        return 1 < len(folders) < len(names) == len(folders) * len(inner_names)

    def _describe(self) -> str:
        """The rows that each layout gives, and how to get them."""
        arrays = next(filter(batch_in, self.probes), self.probes[0])
        batch = batch_in(arrays)
        array = max((batch or arrays).values(), key=lambda array: len(array.shape))
        settings = []
        if self.shard_count and common_length(arrays):
            settings.append(self._describe_stacked(array.shape, ""))
        elif self.shard_count and batch:
            settings.append(self._with_only(batch)._describe_stacked(array.shape, f" and fields={list(batch)}"))
        if not self.has_twins() or are_alike(arrays):
            settings.append(f'layout="samples" for {self._sample_count():,} rows of shape {array.shape}')

        sentences = [f"{last_part(array.file.label)!r} holds an array of shape {array.shape}."]
        if settings:
            sentences.append(f"In its Source, set {', or '.join(settings)}.")
        if 1 < len(self.files.names) != self.shard_count:
            sentences.append(HOW_NAMES_COMBINE)
        if self._may_be_sets():
            sentences.append(f"The series may also be separate sets of rows. {OWN_SOURCES}")
        return " ".join(sentences)

    def _describe_stacked(self, shape: tuple[int, ...], more_settings: str) -> str:
        lengths = [common_length(arrays) for arrays in self.probes]
        rows = f"{sum(lengths) * self.shard_count // len(lengths):,} along the first axis"
        if len(lengths) < self.shard_count:
            rows = f"about {rows}"
        if len(self.probes[0]) > 1:
            rows = f"{rows}, with the fields {examples(self.probes[0], 3)}"
        return f'layout="stacked"{more_settings} for rows of shape {shape[1:]} ({rows})'

    def _describe_sets(self) -> str:
        return (
            f"{self.files.location.label} is read as {sum(map(common_length, self.probes)):,} rows with the fields "
            f"{examples(self.probes[0])}, which is a guess: their dtypes and ranks repeat, so they may be separate "
            f'sets of rows. If they are fields, set layout="stacked" in its Source. {OWN_SOURCES}'
        )

    def _sample_count(self) -> int:
        names = self.files.names
        if len(names) == 1:
            return len(self.probes[0])
        if has_prefixes(self.files.stems):
            return len({(posixpath.dirname(name), last_part(name).partition(".")[0]) for name in names})
        return len(names)
