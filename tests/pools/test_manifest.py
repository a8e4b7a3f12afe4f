import json
import random

import pytest
import yaml

from logifold.errors import LogifoldError
from logifold.limits import MAX_CHARTS, MAX_CLASSES, MAX_MANIFEST_BYTES, MAX_NAME_LENGTH
from logifold.pools.manifest import read_manifest
from logifold.voting.targets import name_targets
from tests.pools.helpers import chart, refusal

CHART = "  - name: net\n    kind: logits\n    val: a.npy\n    test: b.npy\n"
BODY = "labels: {val: y.npy}\ncharts:\n" + CHART
CLEAN = "classes: [cat, dog, fox]\n" + BODY
AWKWARD = [
    "no",
    "010",
    "1.10",
    "NaN",
    "a,b",
    "${x}",
    "靴",
    "null",
    "~",
    "1e3",
    "1_0",
    "2024-01-02",
    "=1+1",
    "7",
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "pool.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_manifest(tmp_path / "pool.yaml")

    return read


def test_names_stay_as_typed(read):
    listed = "".join(f"      - {name}\n" for name in AWKWARD)
    manifest = read(f"classes:\n{listed}{BODY}    targets:\n{listed}".replace("name: net", "name: 010"))
    assert manifest.atlas.classes == tuple(AWKWARD)
    assert {type(name) for name in manifest.atlas.classes} == {str}
    assert manifest.atlas.charts == {"010": tuple((position,) for position in range(len(AWKWARD)))}


@pytest.mark.parametrize(
    ("typed", "classes"),
    [
        ("[7, 0, -1]", (7, 0, -1)),
        ('[7, "0"]', ("7", "0")),
        ("[7, !!str 0]", ("7", "0")),
        ("[7, 010]", ("7", "010")),
        ("[7, +1]", ("7", "+1")),
        ("[7, 1.0]", ("7", "1.0")),
    ],
)
def test_classes_are_integers_only_if_all_are_plain_decimals(read, typed, classes):
    assert read(f"classes: {typed}\n{BODY}").atlas.classes == classes


def test_settings_default_from_the_top(read, tmp_path):
    manifest = read(
        "header: true\nid: 0\nseparator: ;\n" + CLEAN + "    id: '0'\n    separator: \\t\n    key: {val: a}\n"
    )
    (labels,), (val,), (test,) = (
        manifest.labels["val"],
        manifest.outputs["val"]["net"],
        manifest.outputs["test"]["net"],
    )
    assert (labels.path, labels.header, labels.id, labels.separator) == (tmp_path / "y.npy", True, 0, ";")
    assert (val.header, val.id, val.separator, val.key, test.key) == (True, "0", "\t", "a", None)


def test_anchors_merges_and_empty_keys(read):
    manifest = read(
        "classes: &all [cat, dog]\nlabels: {val: y.npy, test: null}\ncharts:\n"
        "  - &first {name: a, kind: probs, val: a.npy, test: b.npy, targets: *all}\n"
        "  - {name: b, <<: *first, targets: }\n"
    )
    assert manifest.kinds == {"a": "probs", "b": "probs"}
    assert list(manifest.labels) == ["val"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_on_windows(read, encoding):
    assert read(CLEAN.replace("\n", "\r\n").encode(encoding)) == read(CLEAN)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
REFUSED = {
    "empty": ("", "must be a mapping"),
    "syntax": (CLEAN + "  - [", "not valid YAML"),
    "bytes": (b"classes: [caf\xe9]", "UTF-8"),
    "documents": (CLEAN + "---\n" + CLEAN, "several YAML documents"),
    "tag": ("classes: !!python/tuple [a, b]\n" + BODY, "plain data"),
    "unknown key": (
        CLEAN + "    target: [cat, dog]\n",
        "'net' has the unknown key `target`. Did you mean `targets`?",
    ),
    "unknown top key": (CLEAN + "zzz: 1\n", "The keys are classes"),
    "repeated key": (CLEAN + "    val: c.npy\n", "line 8 repeats the key `val`"),
    "no kind": (CLEAN.replace("    kind: logits\n", ""), "'net' has no `kind`"),
    "wrong kind": (CLEAN.replace("logits", "scores"), "logits, probs or log-probs"),
    "no labels": (CLEAN.replace("val: y", "test: y"), "`labels` has no `val`"),
    "no charts": (CLEAN.replace(CHART, "  []\n"), "one chart or more"),
    "repeated chart": (CLEAN + CHART, "'net' is used twice"),
    "repeated class": ("classes: [cat, cat]\n" + BODY, "listed twice"),
    "classes as text": ("classes: cat, dog\n" + BODY, "must be a list"),
    "colon in a class": ("classes: [a: b, c]\n" + BODY, "Quote it"),
    "blank class": ("classes:\n  - #1\n  - b\n" + BODY, "quote it"),
    "unknown class": (CLEAN + "    targets: [cat, wolf]\n", "'net' names the unknown class 'wolf'"),
    "overlap": (CLEAN + "    targets: [cat, [cat, dog]]\n", "'net' has overlapping targets"),
    "nested targets": (CLEAN + "    targets: [cat, [[fox], dog]]\n", "one piece of text"),
    "header": (CLEAN + "    header: 0\n", "true or false"),
    "cycle": ("classes: &a [*a]\n", "before it is defined"),
    "bomb": (BOMB, "aliases"),
    "depth": ("classes: " + "[" * 30 + "]" * 30, "nested too deeply"),
    "great depth": ("classes: " + "[" * 200_000, "nest"),
    "size": (CLEAN + "#" * MAX_MANIFEST_BYTES, "size limit"),
    "classes": (f"classes: {list(range(MAX_CLASSES + 1))}\n{BODY}", f"{MAX_CLASSES:,}"),
    "charts": (CLEAN + "  - {}\n" * MAX_CHARTS, f"limit is {MAX_CHARTS:,}"),
    "name": (CLEAN.replace("net", "n" * (MAX_NAME_LENGTH + 1)), f"limit is {MAX_NAME_LENGTH}"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(read, name):
    content, cause = REFUSED[name]
    message = refusal(read, content)
    assert "pool.yaml" in message and cause in message


def test_pyyaml_alone_would_misread():
    assert yaml.safe_load("[no, 010, 1.10]") == [False, 8, 1.1]
    assert yaml.load(REFUSED["repeated key"][0], yaml.BaseLoader)["charts"][0]["val"] == "c.npy"


def test_a_missing_manifest(tmp_path):
    assert "cannot be read" in refusal(read_manifest, tmp_path / "pool.yaml")
    assert "cannot be read" in refusal(read_manifest, tmp_path)


def random_manifest(draw):
    letters = "ab01.,:#-&*![]{}'\"\\ \t\n靴é$%"
    names = AWKWARD + ["".join(draw.choices(letters, k=draw.randint(1, 6))) for _ in range(10)]
    names = list(dict.fromkeys(names))
    classes = draw.sample(range(-5, 30) if draw.random() < 0.2 else names, draw.randint(2, 8))
    charts = []
    for name in draw.sample(names, draw.randint(1, 4)):
        known = draw.sample(classes, draw.randint(2, len(classes)))
        n_targets = draw.randint(2, len(known))
        targets = [sorted(known[start::n_targets], key=classes.index) for start in range(n_targets)]
        charts.append(chart(name, targets=targets, kind=draw.choice(["logits", "probs", "log-probs"])))
    return {"classes": classes, "labels": {"val": "y.npy"}, "charts": charts}


def test_whatever_is_dumped_is_read_back(read):
    for seed in range(150):
        draw = random.Random(seed)
        written = random_manifest(draw)
        style = {"default_flow_style": draw.choice([True, False, None]), "allow_unicode": seed % 2 == 0}
        manifest = read(json.dumps(written) if seed % 5 == 0 else yaml.safe_dump(written, **style))
        classes = manifest.atlas.classes
        assert list(classes) == written["classes"], seed
        assert [
            chart(name, targets=name_targets(classes, targets), kind=manifest.kinds[name])
            for name, targets in manifest.atlas.charts.items()
        ] == written["charts"], seed


def test_a_mangled_manifest_is_read_or_refused(read):
    clean = CLEAN + "    targets: [cat, [dog, fox]]\n    key: {val: a}\n    id: 0\n    header: true\n"
    scraps = [*"[]{}:,-&*!|>'\"#?\n\t \0", "<<: ", "&a ", "*a", "[]", "{}", "null", "---\n", "", ": []"]
    refused = 0
    for seed in range(1500):
        draw, content = random.Random(seed), clean
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content = content[:at] + draw.choice(scraps) + content[at + draw.choice([0, 1, 5]) :]
        try:
            assert len(read(content).atlas.classes) >= 2, seed
        except LogifoldError as error:
            assert "pool.yaml" in str(error), seed
            refused += 1
    assert 0 < refused < 1500
