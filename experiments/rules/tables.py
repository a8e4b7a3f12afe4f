"""The benchmark's records as Markdown tables."""

import pandas as pd

from logifold.voting.rule import RULES

#: Each score's title, and its decimal places.
SCORES = {
    "accuracy": ("Accuracy, %", 2),
    "log_loss": ("Log loss", 4),
    "calibration_error": ("Calibration error", 4),
    "risk_coverage_area": ("Area under the risk-coverage curve", 4),
    "fit_seconds": ("CPU seconds to fit", 2),
}


def markdown(title: str, table: pd.DataFrame, places: int) -> str:
    """A titled table, with a dash where a method does not apply."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return "-" if pd.isna(value) else f"{value:.{places}f}"
        return str(value).replace("|", "\\|")

    rows = [["pool", *table.columns], ["---"] * (table.shape[1] + 1), *table.itertuples()]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(cell, row))} |\n" for row in rows)


def _by_pool(records: pd.DataFrame, score: str) -> pd.DataFrame:
    """Pools by methods, averaged over the draws, over a mean for the methods that apply to every pool."""
    table = records.pivot_table(score, "pool", "method", sort=False)
    return pd.concat([table, table.mean(skipna=False).to_frame("mean").T])


def report(records: pd.DataFrame, promises: pd.DataFrame) -> str:
    """Every table of the benchmark."""
    whole, few = records[records["draw"] == 0], records[records["draw"] > 0]
    parts = [markdown(title, _by_pool(whole, score), places) for score, (title, places) in SCORES.items()]
    peers = whole[~whole["method"].isin(list(RULES))]
    best = peers.loc[peers.groupby("pool", sort=False)["accuracy"].idxmax()].set_index("pool")
    title = "The glued vote's lead over the best peer, in points, with a paired 95% interval"
    parts.insert(1, markdown(title, best[["method", "lead", "lead_low", "lead_high"]], 2))
    if len(few):
        title = f"Accuracy, %, from {few['rows'].max():,} validation rows (mean of {few['draw'].max()} draws)"
        parts.append(markdown(title, _by_pool(few, "accuracy"), 2))
    parts.append(markdown("The promise on the test rows, %", promises.set_index("pool"), 2))
    return "\n".join(parts)
