"""The language of `where` and `row_weight`: a small part of Python's expressions, computed on whole columns."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from lightning_latents.dataset.select.scan import Array, Columns, Reference, Scalars, find_reference
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import StoredField

_TOKEN = re.compile(
    r"""(?P<literal>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d[\w.]*|#[^\n]*)"""
    r"|`(?P<quoted>(?:[^`]|``)*)`"
    r"|(?P<space>[^\S\n ])"
    r"|(?P<name>[^\W\d]\w*(?:\.\w+|\[\d+\])*)(?P<call>\s*\()?",
    re.DOTALL,
)
_KEYWORDS = {"and", "or", "not", "in", "is", "True", "False", "None"}
_SPELLINGS = {"true": "True", "false": "False", "null": "None", "AND": "and", "OR": "or", "NOT": "not", "IN": "in"}

_Operators = Mapping[type, Callable[[Any, Any], Any]]
_COMPARISONS: _Operators = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ARITHMETIC: _Operators = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.remainder,
    ast.Pow: np.float_power,
}
_FUNCTIONS = {"abs": 1, "float": 1, "int": 1, "len": 1, "max": 2, "min": 2, "size": 1}  # with their argument counts
_ON_NUMBERS: Mapping[str, Callable[..., Any]] = {
    "abs": np.abs,
    "float": np.float64,
    "int": np.trunc,
    "max": np.maximum,
    "min": np.minimum,
}
_METHODS = {"startswith": str.startswith, "endswith": str.endswith}


def quote_name(name: str) -> str:
    """A field's name as a filter has to spell it."""
    is_plain = re.fullmatch(r"[^\W\d]\w*", name) and name not in _KEYWORDS
    return name if is_plain else f"`{name.replace('`', '``')}`"


class Expression:
    """A parsed `where` or `row_weight`. `names` are the stored fields that it reads, and it counts `counted`."""

    def __init__(self, text: str, fields: Mapping[str, StoredField], argument: str = "where") -> None:
        self.text = text
        self.setting = f"{argument}={text!r:.200}"  # how messages start
        self._fields = fields
        self._references: dict[str, Reference] = {}
        try:
            # Fields may be named `class` or `views.0`, so each gets a plain name before Python sees it.
            self._tree = ast.parse(f"({_TOKEN.sub(self._rename, text)}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self._error(
                f"is not an expression ({getattr(error, 'msg', 'it is too long')}). Compare with ==, combine with "
                "and, or and not, quote text, and put a name with spaces or signs in `backticks`"
            ) from error
        self.names = list(dict.fromkeys(reference.name for reference in self._references.values()))
        self.counted = list(dict.fromkeys(self._counted()))
        if self.counted and argument == "where":
            raise self._error("uses count(), which only row_weight knows. Store the counts, and filter on those")

    def passes(self, columns: Columns) -> Array:
        """True for the rows that pass."""
        with self._computing(columns, {}):
            return self._truth(self._tree)

    def numbers(self, columns: Columns, counts: Mapping[Reference, Scalars]) -> Scalars:
        """The result for each row, where true is 1. `counts` has the rows' counts for each of `counted`."""
        with self._computing(columns, counts):
            return Scalars(self._number(self._tree), self._missing(self._tree))

    @contextmanager
    def _computing(self, columns: Columns, counts: Mapping[Reference, Scalars]) -> Iterator[None]:
        self._read = columns.read
        self._size = columns.size
        self._counts = counts
        try:
            with np.errstate(all="ignore"):
                yield
        except RecursionError as error:
            raise self._error("is nested too deeply. Use `in [...]` for many alternatives") from error
        except (OverflowError, TypeError) as error:
            raise self._error("has a number that does not fit 64 bits, or is not real") from error

    def _counted(self) -> Iterator[Reference]:
        for node in ast.walk(self._tree):
            match node:
                case ast.Call(ast.Name("count"), [ast.Name(alias)], []) if alias in self._references:
                    yield self._references[alias]
                case ast.Call(ast.Name("count")):
                    raise self._error("needs the name of one stored field in count(), without quotes")

    def _rename(self, match: re.Match[str]) -> str:
        """What stands for one token in the text that Python parses."""
        name = match["name"]
        call = "(" if match["call"] else ""
        if match["space"]:
            return " "  # Text pasted from a web page has no-break spaces.
        if match["literal"] or (name and name.partition("[")[0] in _KEYWORDS):
            return match[0]
        if name in _SPELLINGS and name not in self._fields:
            return _SPELLINGS[name] + call
        method = ""
        if call:
            name, _, method = name.rpartition(".")
            if not name:
                return match[0]
        name = _dotted_name(name, match["quoted"])
        alias = f"_{len(self._references)}"
        self._references[alias] = self._reference(name)
        return f" {alias}.{method}{call}" if call else f" {alias}"

    def _reference(self, name: str) -> Reference:
        reference = find_reference(name, self._fields)
        if reference is None:
            raise self._error(
                f"names {name!r}, which is not a stored field. {suggest(name, self._fields)} "
                "Quote text, and put a name with spaces or signs in `backticks`"
            )
        return reference

    def _truth(self, node: ast.expr) -> Array:
        match node:
            case ast.BoolOp(op, values):
                combine = np.logical_and if isinstance(op, ast.And) else np.logical_or
                return np.asarray(reduce(combine, map(self._truth, values)))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self._truth(operand)
            case ast.Compare(left, ops, rights):
                return np.asarray(reduce(np.logical_and, map(self._compare, [left, *rights], ops, rights)))
        value = self._value(node)
        missing = self._missing(node)
        # Masks are often stored as 0 and 1.
        if _is_text(value) or not np.isin(np.where(missing, 0, value), (0, 1)).all():
            raise self._error(f"uses {self._show(node)} as true or false. Compare it with a value")
        return np.asarray((value != 0) & ~missing)

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Array:
        """Any comparison with a missing value is false."""
        if isinstance(right, ast.Constant) and right.value is None:
            return self._compare_with_none(left, op)
        present = ~(self._missing(left) | self._missing(right))
        if not present.any():
            return present
        value = self._value(left)
        if isinstance(op, ast.In | ast.NotIn):
            is_in = self._contains(left, value, right)
            return np.asarray((is_in if isinstance(op, ast.In) else ~is_in) & present)
        if type(op) not in _COMPARISONS:
            raise self._error("uses `is`, which is only for None. Compare with ==")
        other = self._alike(left, value, right)
        return np.asarray(_COMPARISONS[type(op)](value, other) & present)

    def _compare_with_none(self, node: ast.expr, op: ast.cmpop) -> Array:
        """An empty text counts as None, since a table cannot tell the two apart."""
        if not isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
            raise self._error("orders by None. Write `is None` or `is not None`")
        value = self._value(node)
        absent = self._missing(node) | (_is_text(value) and value == "")
        return np.asarray(absent if isinstance(op, ast.Is | ast.Eq) else ~absent)

    def _contains(self, left: ast.expr, value: Any, right: ast.expr) -> Array:
        if not isinstance(right, ast.List | ast.Tuple | ast.Set):
            text = self._value(right)
            if not _is_text(value) or not _is_text(text):
                raise self._error(f"looks in {self._show(right)}. `in` takes a list such as [1, 2], or two texts")
            return np.asarray(np.frompyfunc(operator.contains, 2, 1)(text, value), bool)
        options = [self._alike(left, value, option) for option in right.elts]
        if any(np.ndim(option) for option in options):
            raise self._error("has a field in a list. A list holds numbers or quoted text")
        if _is_text(value):
            return np.asarray(np.frompyfunc(set(options).__contains__, 1, 1)(value), bool)
        # As with ==, 0.1 means the nearest number in the field's own precision.
        dtype = np.asarray(value).dtype
        return np.isin(value, np.array(options, dtype if dtype.kind == "f" else None))

    def _alike(self, left: ast.expr, value: Any, right: ast.expr) -> Any:
        """The value of `right`, which must be text if `value`, that of `left`, is text."""
        other = self._value(right)
        if _is_text(value) != _is_text(other):
            text, number = (left, right) if _is_text(value) else (right, left)
            raise self._error(
                f"compares the text {self._show(text)} with the number {self._show(number)}. Quote both or neither, "
                "or convert a field with int() or float(). A column is text if any of its values is not a number"
            )
        return other

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool() | int() | float() | str() as constant):
                return constant
            case ast.Name(alias) if alias in self._references:
                values = self._read(self._references[alias]).values
                return values.astype(np.int64) if values.dtype.kind in "iu" and values.itemsize < 8 else values
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, ast.Constant(int() | float() as number)):
                return -number if isinstance(op, ast.USub) else number
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self._number(left), self._number(right))
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(ast.Invert()):
                raise self._error("uses &, | or ~. Write and, or and not")
            case ast.BoolOp() | ast.Compare() | ast.UnaryOp(ast.Not()):
                return self._truth(node)
            case ast.Call(ast.Name("count"), [ast.Name(alias)]):
                return self._counts[self._references[alias]].values
            case ast.Call(ast.Name(function), arguments, []) if _FUNCTIONS.get(function) == len(arguments):
                return self._call(function, *arguments)
            case ast.Call(ast.Attribute(owner, method), [ast.Constant(str() as part)], []) if method in _METHODS:
                return np.asarray(np.frompyfunc(_METHODS[method], 2, 1)(self._text(owner), part), bool)
        raise self._error(
            f"holds {self._show(node)}, which a filter cannot compute. It knows comparisons, and, or, not, in, "
            f"arithmetic, {', '.join(_FUNCTIONS)}, startswith and endswith"
        )

    def _call(self, function: str, first: ast.expr, *others: ast.expr) -> Any:
        if function == "size":
            if not isinstance(first, ast.Name) or self._references[first.id].members:
                raise self._error("needs the name of a stored field in size(), without quotes")
            return self._size(self._references[first.id].name)
        if function == "len":
            return np.asarray(np.frompyfunc(len, 1, 1)(self._text(first)), np.int64)
        if function in ("int", "float"):
            return self._convert(function, first)
        return _ON_NUMBERS[function](*map(self._number, (first, *others)))

    def _convert(self, function: str, node: ast.expr) -> Any:
        """`int()` or `float()`, of a number or a text."""
        value = self._value(node)
        if not _is_text(value):
            return _ON_NUMBERS[function](_widened(value))
        try:
            return np.asarray(value, object).astype(np.int64 if function == "int" else np.float64)
        except ValueError as error:
            raise self._error(
                f"cannot convert {self._show(node)} ({error}). Mend that value, or leave its row out with exclude="
            ) from error

    def _number(self, node: ast.expr) -> Array:
        value = self._value(node)
        if _is_text(value):
            raise self._error(f"computes with the text {self._show(node)}. Convert it with int() or float()")
        return _widened(value)

    def _text(self, node: ast.expr) -> Any:
        value = self._value(node)
        if _is_text(value):
            return value
        if not self._missing(node).all():
            raise self._error(f"needs text, but {self._show(node)} is a number")
        return np.full(np.shape(value), "", object)

    def _missing(self, node: ast.AST) -> Array:
        masks = (operand.missing for operand in self._operands(node))
        return np.asarray(reduce(operator.or_, masks, np.asarray(False)))

    def _operands(self, node: ast.AST) -> Iterator[Scalars]:
        """The values of fields that a node computes with."""
        match node:
            case ast.Name(alias) if alias in self._references:
                yield self._read(self._references[alias])
            case ast.Call(ast.Name("count"), [ast.Name(alias)]):
                yield self._counts[self._references[alias]]
            case ast.Call(ast.Name("size")) | ast.Compare():
                pass
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from self._operands(child)

    def _show(self, node: ast.expr) -> str:
        """A part of the filter, with the names that the user wrote."""
        names = {alias: ".".join([found.name, *found.members]) for alias, found in self._references.items()}
        text = re.sub(r"\b_\d+\b", lambda match: names.get(match[0], match[0]), ast.unparse(node))
        return repr(text)[:80]

    def _error(self, problem: str) -> LatentsError:
        return LatentsError(f"{self.setting} {problem}.")


def _dotted_name(name: str | None, quoted: str) -> str:
    """`box[3]` is `box.3`. A name in backticks is taken as it stands."""
    if name is None:
        return quoted.replace("``", "`")
    return name.replace("[", ".").replace("]", "")


def _widened(value: Any) -> Array:
    """In 64 bits, so that `height * width` does not overflow its stored type."""
    number = np.asarray(value, np.int64 if isinstance(value, int) else None)
    wide_types = {"f": np.float64, "b": np.int64}
    return number.astype(wide_types.get(number.dtype.kind, number.dtype))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.kind == "O")
