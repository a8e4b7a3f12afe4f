"""Matching the names in a header to a chart's targets.

Case, punctuation and a shared prefix or suffix are ignored. A thick target is named by one of its classes, or
by all (``dog+fox``). A header that names no class leaves the columns in the order of the targets. One that
names only some, or ``0,1,2`` where the targets list those classes in another order, is ambiguous and refused.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile

from logifold.errors import listing
from logifold.pools.cells import counts_from, words
from logifold.pools.files import File

#: Per output, the names of its classes as text.
TextTargets = Sequence[Sequence[str]]
#: The most words that a header may put before or after every class name.
_AFFIX_WORDS = 4


def match_columns(names: list[str], targets: TextTargets, classes: Collection[str], file: File) -> list[int]:
    """For each target, the position in ``names`` of its column. There is one name for each target.

    A header that names no class leaves the columns in the order of the targets.
    """
    in_order = list(range(len(targets)))
    owner = {name: output for output, target in enumerate(targets) for name in target}
    found = exact = [owner.get(name) for name in names]
    stems = _stems(names)
    for start, end in affixes(names, targets)[:1] if None in exact else ():
        found = [owner[name[len(start) : len(name) - len(end)]] for name in names]
    if None in found:
        spelled = {words(" ".join(target)): output for output, target in enumerate(targets)}
        loose = [[spelled.get(name) if name else None for name in stem] for stem in stems]
        found = min(exact, *loose, key=lambda match: match.count(None))
    # pandas numbers unnamed columns 0, 1, 2; other programs write V1, V2, V3 or p0, p1, p2.
    numbered = counts_from(names) == 0 or (
        not any(name in classes for name in names)
        and counts_from([" ".join(name) for name in stems[-1]]) is not None
    )
    if set(found) == set(in_order):
        if numbered and found != in_order and any(name.isdecimal() for name in owner):
            raise file.refusal(
                f"the columns {listing(names)} may be classes or mere positions, and the targets are in "
                "another order. If they are classes, list `targets` in the header's order; if not, name the "
                "columns output_a, output_b and so on."
            )
        return sorted(in_order, key=lambda column: found[column] or 0)
    if numbered:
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


def affixes(names: list[str], targets: TextTargets) -> list[tuple[str, str]]:
    """Each prefix and suffix with which every class, exactly as it is written, is among the names.

    >>> affixes(["id", "p_C", "p_C++"], [["C"], ["C++"]])
    [('p_', '')]
    """
    if any(len(target) > 1 for target in targets):
        return []
    present = set(names)
    longest = max((target[0] for target in targets), key=len)
    tried = (
        (name[:at], name[at + len(longest) :])
        for name in names
        for at in range(len(name))
        if name.startswith(longest, at)
    )
    return [
        (start, end)
        for start, end in dict.fromkeys(tried)
        if all(start + name + end in present for (name,) in targets)
    ]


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


def _stems(names: list[str]) -> list[list[tuple[str, ...]]]:
    """The names as words, less more and more of the words that all of them start or end with.

    >>> _stems(["prob_cat", "prob_sea_lion"])
    [[('prob', 'cat'), ('prob', 'sea', 'lion')], [('cat',), ('sea', 'lion')]]
    """
    spelled = [words(name) for name in names]

    def shared(parts: list[tuple[str, ...]]) -> range:
        alike = takewhile(lambda column: len(set(column)) == 1, zip(*parts, strict=False))
        return range(min(len(list(alike)), _AFFIX_WORDS) + 1)

    starts = shared(spelled)
    ends = shared([name[::-1] for name in spelled])
    return [[name[start : len(name) - end] for name in spelled] for start in starts for end in ends]
