"""Parquet files, read by pandas so that a stored index comes back."""

import numpy as np

from logifold.pools.files import File
from logifold.pools.formats.arrays import as_text
from logifold.pools.formats.tables import HEAD_ROWS, Table


class ParquetTable(Table):
    """A Parquet file. Its index comes first, as in the CSV file that pandas would write."""

    def __init__(self, file: File) -> None:
        import pandas as pd

        self.file = file
        with file.reading():
            frame = pd.read_parquet(file.path)
            if frame.empty:
                raise file.refusal("the file is empty. Save one row per input.")
            index = frame.index.to_frame(index=False)
            names = ["" if name is None else str(name) for name in frame.index.names]
            self.columns = [column for _, column in index.items()]
            # The default index is not a column of the file, so it must not shift the position in `id`.
            if names == [""] and frame.index.equals(pd.RangeIndex(len(frame))):
                names, self.columns = [], []
            for name, column in frame.items():
                # A column of lists holds a whole row of outputs in each cell.
                if isinstance(column.iloc[0], np.ndarray):
                    parts = list(pd.DataFrame(np.stack(column.tolist())).items())
                else:
                    parts = [(name, column)]
                names += [str(part).strip() for part, _ in parts]
                self.columns += [values for _, values in parts]
        self.names = names
        self.head = [self._text(column, HEAD_ROWS) for column in range(len(names))]

    def is_text(self, column: int) -> bool:
        return self.columns[column].dtype.kind not in "iuf"

    def text(self, column: int) -> list[str]:
        return self._text(column, None)

    def _text(self, column: int, n_rows: int | None) -> list[str]:
        values = self.columns[column].iloc[:n_rows].astype(object)
        with self.file.reading():
            return as_text(values.where(values.notna(), "").to_numpy())

    def numbers(self, columns: list[int]) -> np.ndarray:
        return np.stack([self._floats(column) for column in columns], axis=1)

    def _floats(self, column: int) -> np.ndarray:
        values = self.columns[column]
        if isinstance(values.dtype, np.dtype) and values.dtype.kind == "f":
            return values.to_numpy()
        try:
            return values.to_numpy(dtype=np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise self.file.refusal(
                f"the column {self.name(column)!r} does not hold numbers. Remove it, or name it with `id`."
            ) from error
