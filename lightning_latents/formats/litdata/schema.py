"""The leaves of a LitData sample, from the `config` of its index."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_latents.formats.indexed.index import Index

DEEPEST_NESTING = 64

_KEYED = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict")
_LIST_DTYPES = {"int": "int64", "float": "float64", "bool": "bool"}


@dataclass(frozen=True)
class Leaf:
    """One value of a nested sample: the keys that lead to it, and the serializer that wrote it."""

    path: tuple[str, ...]
    serializer: str
    list_dtype: str | None = None  # set for a `json` leaf that is a flat list of one kind of number in every row

    def __repr__(self) -> str:
        return repr(f"{'.'.join(self.path)}: {self.serializer}")


def read_leaves(index: Index, config: dict[str, Any]) -> list[Leaf]:
    serializers = index.strings(config, "data_format")
    spec = _parse(index, index.get(config, "data_spec", str))
    root = spec[1] if isinstance(spec, list) and len(spec) == 2 else None  # after a protocol number
    paths = list(_paths(index, root, ()))
    if not paths or len(paths) != len(serializers):
        raise index.damaged(f"its data_spec has {len(paths):,} leaves, and its data_format {len(serializers):,}")
    leaves = []
    for path, serializer in zip(paths, serializers, strict=True):
        list_dtype = _list_dtype(config.get("types"), path) if serializer == "json" else None
        leaves.append(Leaf(path, serializer, list_dtype))
    return leaves


def leaf_names(leaves: list[Leaf], unnamed: str) -> list[str]:
    """Dotted paths. Where two coincide, as the key "a.b" and a nested "b" do, the later gets a `_` at its end."""
    names: dict[str, None] = {}
    for leaf in leaves:
        name = ".".join(leaf.path) if leaf.path else unnamed
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def _parse(index: Index, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise index.damaged(f"its data_spec is not valid JSON ({error})") from error


def _paths(index: Index, node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    children = index.get(node, "children_spec", list)
    if node.get("type") is None:
        yield path
        return
    if len(path) == DEEPEST_NESTING:
        raise index.damaged(f"its samples are nested deeper than the limit of {DEEPEST_NESTING}")
    keys: Any = list(range(len(children)))
    if node["type"] in _KEYED:
        context = node.get("context")
        keys = context.get("dict_context") if isinstance(context, dict) else _parse(index, str(context))
    if not isinstance(keys, list) or len(keys) != len(children) or len(set(map(repr, keys))) != len(keys):
        raise index.damaged(f"the keys in its data_spec do not match the {len(children):,} values that they name")
    for key, child in zip(keys, children, strict=True):
        yield from _paths(index, child, (*path, str(key)))


def _list_dtype(types: Any, path: tuple[str, ...]) -> str | None:
    """The writer records in `types` what all rows held, so one row's luck does not decide."""
    node: Any = {"fields": types}
    for key in path:
        fields = node.get("fields") if isinstance(node, dict) else None
        node = fields.get(key) if isinstance(fields, dict) else None
    for kind, dtype in _LIST_DTYPES.items():
        if node == {"type": "list", "value": kind}:
            return dtype
    return None
