"""Runs NannyML's CBPE, in an environment of its own, on the probabilities in an .npz file."""

import json
import sys
from typing import Any

import numpy as np
import pandas as pd
from nannyml import CBPE

if __name__ == "__main__":
    arrays = dict(np.load(sys.argv[1]))
    labels, known = arrays.pop("labels"), arrays.pop("reference")
    columns = {position: f"p{position}" for position in range(known.shape[1])}

    def frame(probabilities: np.ndarray) -> Any:
        return pd.DataFrame(probabilities).rename(columns=columns).assign(answer=probabilities.argmax(1))

    names = {"y_pred_proba": columns, "y_pred": "answer", "y_true": "label"}
    estimator = CBPE(["accuracy"], problem_type="classification_multiclass", chunk_number=1, **names)
    estimator.fit(frame(known).assign(label=labels))
    found = {
        key: estimator.estimate(frame(values)).filter(period="analysis").to_df()
        for key, values in arrays.items()
    }
    print(json.dumps({key: float(table["accuracy", "value"].iloc[0]) for key, table in found.items()}))
