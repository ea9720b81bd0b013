"""YAML or JSON, as people save it, to plain values within fixed bounds.

A value is a dict, a list, a string, a bool or None. Numbers stay text until a field's reader knows
what they are, so that no digit of a quantity is lost to a float.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from closeknit.formats.fields import Field, shown
from closeknit.model import wording
from closeknit.model.errors import InputError

MAX_BYTES = 16 << 20
MAX_DEPTH = 100
MAX_VALUES = 1_000_000  # an alias counts as all that it stands for

_TOO_DEEP = (f"is nested more than {MAX_DEPTH} deep", "Check that it is the right file")
_TOO_MANY = (
    f"holds more than {MAX_VALUES:,} values, with aliases written out",
    "Split it, or give only the objects in question",
)
_SPACE = re.compile(r"\s*")
# Kubernetes reads YAML 1.1, where these words are not text and 010 is eight.
_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "true yes on"), (False, "false no off"), (None, "null ~ "))
    for word in words.split(" ")
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0x[0-9a-fA-F]{1,16}|0o?[0-7]{1,22}|0b[01]{1,64}|[1-9][0-9]{0,19})")
# What is seen near a syntax error -> its likely cure.
_CURES = {
    "{{": "If it is a template, render it first",
    "\xa0": "Replace the no-break spaces with plain ones",
    "```": "Remove the Markdown fence",
    "// ": "Start a comment with #",
    "\t": "Indent with spaces, not tabs",
}
_MERGE = object()
_NO_KEY = object()


def decode_documents(content: bytes, where: str) -> list[Field]:
    """Return each document that is not empty."""
    text = _decode_text(content, where)
    found = _read_json(text, where) if text.lstrip()[:1] in ("{", "[") else _read_yaml(text, where)
    found = [(line, value) for line, value in found if value is not None]
    return [
        Field(value, f"{where}, document at line {line}" if len(found) > 1 else where)
        for line, value in found
    ]


def _decode_text(content: bytes, where: str) -> str:
    if len(content) > MAX_BYTES:
        raise InputError(where, f"is larger than {wording.size(MAX_BYTES)}", _TOO_MANY[1])
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{where}, line {line}", "is not UTF-8", "Save it as UTF-8") from error
    return text.replace("\n\ufeff", "\n")  # `cat` leaves each file's mark in


def _read_json(text: str, where: str) -> list[tuple[int, Any]]:
    try:
        found = list(_json_documents(text, where))
    except RecursionError:
        raise InputError(where, *_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        try:
            return _read_yaml(text, where)  # which may start with a bracket too
        except _YamlSyntaxError:
            if not re.match(r'[\s\[]*\{\s*"', text[:1000]):
                raise
        place = f"{where}, line {error.lineno}"
        cure = f"Check the commas, quotes and brackets up to column {error.colno}"
        raise InputError(place, f"is not valid JSON ({error.msg})", cure) from error
    _check_bounds([value for _, value in found], where)
    return found


def _json_documents(text: str, where: str) -> Iterator[tuple[int, Any]]:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise InputError(where, f"has the key {shown(key)} twice", "Remove one")
            values[key] = value
        return values

    decoder = json.JSONDecoder(
        object_pairs_hook=mapping, parse_int=str, parse_float=str, parse_constant=str
    )
    line, start, end = 1, 0, 0
    for _ in range(MAX_VALUES):
        space = _SPACE.match(text, end)
        if not space or space.end() == len(text):
            return
        line, start = line + text.count("\n", start, space.end()), space.end()
        value, end = decoder.raw_decode(text, start)
        yield line, value
    raise InputError(where, *_TOO_MANY)


def _check_bounds(level: list[Any], where: str) -> None:
    total = 0
    for _ in range(MAX_DEPTH + 1):
        if (total := total + len(level)) > MAX_VALUES:
            raise InputError(where, *_TOO_MANY)
        nested = [value for value in level if isinstance(value, dict | list)]
        if not nested:
            return
        level = [v for one in nested for v in (one.values() if isinstance(one, dict) else one)]
    raise InputError(where, *_TOO_DEEP)


class _YamlSyntaxError(InputError):
    pass


def _read_yaml(text: str, where: str) -> list[tuple[int, Any]]:
    import yaml  # the state files and most generated input never need it

    builder = _Builder(where)
    try:
        # Only the parser is used: the loader's own tree building recurses without a bound.
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            builder.take(type(event).__name__, event)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else builder.line
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may notice first
            raise InputError(f"{where}, line {line}", *_TOO_DEEP) from error
        near = "".join(text.split("\n", line)[max(line - 3, 0) : line])
        cures = (cure for sign, cure in _CURES.items() if sign in near)
        cure = next(cures, "Check the indentation and the quotes")
        problem = f"is not valid YAML ({error.problem})"
        raise _YamlSyntaxError(f"{where}, line {line}", problem, cure) from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise _YamlSyntaxError(where, "holds control characters", "Save it as UTF-8") from error
    return builder.documents


class _Open:
    """A list or mapping whose end has not come yet."""

    __slots__ = ("anchor", "height", "key", "merged", "value", "values_before")

    def __init__(self, value: Any, anchor: str | None, values_before: int) -> None:
        self.value = value
        self.anchor = anchor
        self.values_before = values_before
        self.height = 1
        self.key: object = _NO_KEY
        self.merged: dict[str, Any] = {}


class _Builder:
    """Builds documents from YAML's events, and stops as soon as a bound is passed."""

    def __init__(self, where: str) -> None:
        self.documents: list[tuple[int, Any]] = []
        self.line = 1
        self._where = where
        self._first_line = 1
        self._values = 0
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # the value, its size and height

    def take(self, kind: str, event: Any) -> None:
        self.line = event.start_mark.line + 1
        if not self._open:
            self._first_line = self.line
        if kind == "ScalarEvent":
            self._scalar(event)
        elif kind in ("MappingStartEvent", "SequenceStartEvent"):
            empty: object = {} if kind == "MappingStartEvent" else []
            self._open.append(_Open(empty, event.anchor, self._values))
            self._count(1, 0)
        elif kind in ("MappingEndEvent", "SequenceEndEvent"):
            done = self._open.pop()
            value = done.merged | done.value if done.merged else done.value
            if done.anchor:
                self._anchors[done.anchor] = (value, self._values - done.values_before, done.height)
            self._add(value, done.height)
        elif kind == "AliasEvent":
            if event.anchor not in self._anchors:
                problem = f"the alias {shown(event.anchor)} has no finished anchor before it"
                raise self._error(problem, "Define the anchor first, or put the text in quotes")
            value, size, height = self._anchors[event.anchor]
            self._count(size, height)
            self._add(value, height)

    def _scalar(self, event: Any) -> None:
        value = event.value
        bare = event.implicit[0] or (event.tag or "").endswith((":null", ":bool", ":int"))
        if self._open and self._open[-1].key is _NO_KEY and isinstance(self._open[-1].value, dict):
            value = _MERGE if bare and value == "<<" else value
        else:
            value = _resolve(value) if bare else value
            self._count(1, 0)
        if event.anchor:
            self._anchors[event.anchor] = (event.value if value is _MERGE else value, 1, 0)
        self._add(value, 0)

    def _count(self, size: int, height: int) -> None:
        self._values += size
        if self._values > MAX_VALUES:
            raise self._error(*_TOO_MANY)
        if len(self._open) + height > MAX_DEPTH:
            raise self._error(*_TOO_DEEP)

    def _add(self, value: Any, height: int) -> None:
        if not self._open:
            self.documents.append((self._first_line, value))
            return
        parent = self._open[-1]
        parent.height = max(parent.height, height + 1)
        if isinstance(parent.value, list):
            parent.value.append(value)
        elif parent.key is _NO_KEY:
            parent.key = self._checked_key(value, parent.value)
        elif parent.key is _MERGE:
            parent.key = _NO_KEY
            self._merge(value, parent.merged)
        else:
            parent.value[parent.key], parent.key = value, _NO_KEY

    def _checked_key(self, key: object, mapping: dict[str, Any]) -> object:
        if key is _MERGE:
            return key
        if not isinstance(key, str):
            raise self._error("has a key that is not text", "If it is a template, render it first")
        if key in mapping:
            cure = "Remove one; between two objects, put a line of ---"
            raise self._error(f"has the key {shown(key)} twice", cure)
        return key

    def _merge(self, value: Any, merged: dict[str, Any]) -> None:
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise self._error("<< merges only mappings", "Give it an alias of a mapping")
            for key, inner in source.items():
                merged.setdefault(key, inner)

    def _error(self, problem: str, cure: str) -> InputError:
        return InputError(f"{self._where}, line {self.line}", problem, cure)


def _resolve(bare: str) -> str | bool | None:
    if bare in _WORDS:
        return _WORDS[bare]
    if bare[0] in "+-0123456789" and _INTEGER.fullmatch(digits := bare.replace("_", "")):
        octal = digits.lstrip("+-").startswith("0") and digits.lstrip("+-").isdigit()
        return str(int(digits, 8 if octal else 0))
    return bare
