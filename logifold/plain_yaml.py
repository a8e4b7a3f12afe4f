"""YAML as plain data: mappings, lists, and scalars that stay as they were typed."""

from typing import Any

import yaml
from yaml.composer import Composer

from logifold.errors import LogifoldError
from logifold.limits import MAX_MANIFEST_BYTES

MAX_DEPTH = 16
#: The most values that the aliases of a manifest, and those of a config, may stand for.
MAX_REPEATED = MAX_MANIFEST_BYTES // 2
MAX_REPEATED_IN_CONFIG = 10_000
_BARE = "bare"
_TAGS = {_BARE, *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map"))}
# libyaml parses fast. Its composer takes no limits, and overflows the C stack on deep nesting.
_BASES: Any = (Composer, yaml.CBaseLoader) if yaml.__with_libyaml__ else (yaml.BaseLoader,)


class Bare(str):
    """A scalar typed without quotes, which may therefore stand for an integer, a truth value or nothing."""

    __slots__ = ()


def parse(data: bytes) -> Any:
    """Read one YAML document without converting any scalar.

    >>> parse(b"classes: [no, 010, 1.10]")
    {'classes': ['no', '010', '1.10']}
    """
    try:
        documents = [document for document in yaml.load_all(data, _Loader) if document != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise LogifoldError(
            f"line {line} is not valid YAML ({error.problem}). Indent with spaces, close every bracket, and "
            "put quotes round a name that holds any of , : # [ ] { }."
        ) from error
    except yaml.YAMLError as error:
        raise LogifoldError("this is not YAML text in UTF-8. Save the manifest as UTF-8.") from error
    if len(documents) > 1:
        raise LogifoldError("there are several YAML documents. Remove the `---` between them.")
    return documents[0] if documents else None


def check_limits(text: str | bytes) -> None:
    """Raise a `YAMLError` for a config whose aliases OmegaConf 2.3 would expand without bound."""
    try:
        _Loader(text, MAX_REPEATED_IN_CONFIG).get_single_node()
    except LogifoldError as error:
        raise yaml.YAMLError(str(error)) from error


class _Loader(*_BASES):  # type: ignore[misc]
    """PyYAML's own loaders let a repeated key win silently, and set no limit on nesting or aliases."""

    def __init__(self, text: str | bytes, most_repeated: int = MAX_REPEATED) -> None:
        _BASES[-1].__init__(self, text)
        Composer.__init__(self)
        self.most_repeated = most_repeated
        self.depth = 0
        self.n_written = 0
        self.n_repeated = 0
        #: How many values each anchor stands for, once it is complete.
        self.sizes: dict[str | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: object) -> yaml.Node:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.sizes:
                raise _refusal(
                    event, f"uses *{event.anchor} before it is defined. If it is a name, quote it."
                )
            self.n_repeated += self.sizes[event.anchor]
            if self.n_repeated > self.most_repeated:
                raise _refusal(
                    event, f"makes aliases expand past the limit of {self.most_repeated:,} values."
                )
            return super().compose_node(parent, index)
        if self.depth > MAX_DEPTH:
            raise _refusal(event, f"is nested too deeply; the limit is {MAX_DEPTH} levels. Remove brackets.")
        # YAML lets an anchor be defined again, and PyYAML does not.
        self.anchors.pop(event.anchor, None)
        self.sizes.pop(event.anchor, None)
        before = self.n_written + self.n_repeated
        self.n_written += 1
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.sizes[event.anchor] = self.n_written + self.n_repeated - before
        if isinstance(event, yaml.ScalarEvent) and not event.style and not event.tag:
            node.tag = _BARE
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag not in _TAGS:
            raise _refusal(node, f"has the tag {node.tag!r}, but a manifest is plain data. Remove the tag.")
        return Bare(node.value) if node.tag == _BARE else super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = self.construct_object(key_node)
            if not isinstance(key, str):
                raise _refusal(key_node, "has a key that is not text. Quote a name that holds brackets.")
            if key in mapping:
                raise _refusal(key_node, f"repeats the key `{key}`. Give each key once.")
            mapping[key] = self.construct_object(value_node)
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise LogifoldError("`<<` must be followed by the alias of a mapping.")
            mapping = defaults | mapping
        return mapping


def _refusal(place: Any, fault: str) -> LogifoldError:
    """An error that names the line of an event or a node."""
    return LogifoldError(f"line {place.start_mark.line + 1} {fault}")
