"""YAML as plain data: mappings, lists, and scalars that stay as they were typed."""

from collections.abc import Iterator
from typing import Any

import yaml

from logifold.errors import LogifoldError
from logifold.limits import MAX_MANIFEST_BYTES

MAX_DEPTH = 16
#: No manifest within the size limit can hold more values than this, unless aliases multiply them.
MAX_VALUES = MAX_MANIFEST_BYTES // 2
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map"))}


class Bare(str):
    """A scalar typed without quotes, which may therefore stand for an integer, a truth value or nothing."""

    __slots__ = ()


def parse(data: bytes) -> Any:
    """Read one YAML document without converting any scalar.

    >>> parse(b"classes: [no, 010, 1.10]")
    {'classes': ['no', '010', '1.10']}
    """
    try:
        # Events, unlike composed nodes, can be refused before deep nesting overflows the C stack.
        events = yaml.parse(data, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        composer = _Composer(events)
        documents = [composer.value(next(events)) for e in events if isinstance(e, yaml.DocumentStartEvent)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise LogifoldError(
            f"line {line} is not valid YAML ({error.problem}). Indent with spaces, close every bracket, and "
            "put quotes round a name that holds any of , : # [ ] { }."
        ) from error
    except yaml.YAMLError as error:
        raise LogifoldError("this is not YAML text in UTF-8. Save the manifest as UTF-8.") from error
    documents = [document for document in documents if document != ""]
    if len(documents) > 1:
        raise LogifoldError("there are several YAML documents. Remove the `---` between them.")
    return documents[0] if documents else None


class _Composer:
    """PyYAML's loaders let a repeated key win silently, and set no limit on nesting or aliases."""

    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.count = 0

    def value(self, event: Any, depth: int = 0) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag not in _TAGS:
            raise _refusal(event, f"has the tag {event.tag!r}, but a manifest is plain data. Remove the tag.")
        if depth > MAX_DEPTH:
            raise _refusal(event, f"is nested too deeply; the limit is {MAX_DEPTH} levels. Remove brackets.")
        before = self.count
        self.count += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else Bare(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - before
        return value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self.anchors:
            raise _refusal(event, f"uses *{event.anchor} before it is defined. If it is a name, quote it.")
        value, size = self.anchors[event.anchor]
        self.count += size
        if self.count > MAX_VALUES:
            raise _refusal(
                event, f"has aliases that expand past the limit of {MAX_VALUES:,} values. Use fewer."
            )
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._until_end():
            key = self.value(event, depth)
            if not isinstance(key, str):
                raise _refusal(event, "has a key that is not text. Quote a name that holds brackets.")
            if key in mapping:
                raise _refusal(event, f"repeats the key `{key}`. Give each key once.")
            mapping[key] = self.value(next(self.events), depth)
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise LogifoldError("`<<` must be followed by the alias of a mapping.")
            mapping = defaults | mapping
        return mapping


def _refusal(event: Any, fault: str) -> LogifoldError:
    return LogifoldError(f"line {event.start_mark.line + 1} {fault}")
