"""Matching the names in a header to a chart's targets."""

from collections.abc import Collection, Sequence
from os.path import commonprefix

from logifold.errors import listing
from logifold.society.pools.cells import counts_from, words
from logifold.society.pools.files import File

#: Per output, the names of its classes as text.
TextTargets = Sequence[Sequence[str]]


def match_columns(names: list[str], targets: TextTargets, classes: Collection[str], file: File) -> list[int]:
    """For each target, the position in ``names`` of its column. There is one name for each target.

    A header that names no class leaves the columns in the order of the targets.
    """
    in_order = list(range(len(targets)))
    stems = _stems(names)
    start = counts_from([" ".join(stem) for stem in stems])
    owner = {name: output for output, target in enumerate(targets) for name in target}
    found = [owner.get(name) for name in names]
    if None in found:
        found = max(found, *_loose_matches(names, targets), key=lambda match: -match.count(None))
    if set(found) == set(in_order):
        if start is not None and found != in_order and (start == 0 or names[0] != "1"):
            raise file.refusal(
                f"the columns {listing(names)} may be classes or mere positions, and the targets are in "
                "another order. If they are classes, list `targets` in the header's order; if not, name the "
                "columns after their classes."
            )
        return sorted(in_order, key=lambda column: found[column] or 0)
    if start is not None:
        return in_order
    named = any(output is not None for output in found)
    for column, (name, output) in enumerate(zip(names, found, strict=True)):
        # A thick target has no name of its own, so its column may be called anything.
        free = output is None and name not in classes and (len(targets[column]) > 1 or not named)
        if output != column and not free:
            declared = listing(target[0] if len(target) == 1 else list(target) for target in targets)
            raise file.refusal(
                f"the header {listing(names)} does not match the targets {declared} at the column {name!r}. "
                "Correct the header, or list `targets` to match it."
            )
    return in_order


def stands_for_first(name: str, targets: TextTargets, classes: Collection[str], file: File) -> bool:
    """Whether the one column of a chart with two targets is named after the first, not the second."""
    # pandas calls an unnamed column 0.
    if name == "0" or name in targets[1]:
        return False
    if name in targets[0]:
        return True
    phrase = f" {' '.join(words(name))} "
    first, second = (any(f" {' '.join(words(n))} " in phrase for n in target) for target in targets)
    if name in classes or (first and not second):
        raise file.refusal(
            f"a single column stands for the second target, {listing(targets[1])}, but this one is called "
            f"{name!r}. Name it exactly after its class, or correct `targets`."
        )
    return False


def _loose_matches(names: list[str], targets: TextTargets) -> list[list[int | None]]:
    """Each column's target apart from case and punctuation, and then apart from a shared ``prob_`` too."""
    joined = [" ".join(target) for target in targets]
    whole, header = [words(name) for name in joined], [words(name) for name in names]
    matches = []
    for ours, theirs in ((header, whole), (_stems(names), whole), (_stems(names), _stems(joined))):
        owner = {name: output for output, name in enumerate(theirs) if name}
        matches.append([owner.get(name) for name in ours])
    return matches


def _stems(names: list[str]) -> list[tuple[str, ...]]:
    """The words of each name, less those that all start or end with.

    >>> _stems(["prob_cat", "prob_sea_lion"])
    [('cat',), ('sea', 'lion')]
    """
    stems = [words(name) for name in names]
    for _ in ("start", "end"):
        shared = len(commonprefix(stems))
        stems = [stem[shared:][::-1] for stem in stems]
    return stems
