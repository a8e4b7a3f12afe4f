"""Sizes past which input is refused at once. docs/limits.md lists them."""

MAX_CHARTS = 10_000
MAX_CLASSES = 50_000
MAX_TREE_NODES = 10_000
MAX_MANIFEST_BYTES = 8 * 2**20
MAX_NAME_LENGTH = 500
MAX_FOLDS = 64
