"""One file of a pool: where it is, how to read it, and whom to name when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from logifold.errors import LogifoldError

if TYPE_CHECKING:
    from pandas import DataFrame

FORMATS = {
    ".npy": "NumPy",
    ".npz": "NumPy",
    ".pt": "PyTorch",
    ".pth": "PyTorch",
    ".safetensors": "safetensors",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".txt": "CSV",
    ".parquet": "Parquet",
}


@dataclass(frozen=True)
class File:
    """A file of outputs or labels, with the settings that settle how it is read.

    Attributes:
        path: Its suffix gives the format.
        owner: What a message calls the chart, or the labels.
        header: Whether the first line of a CSV file names the columns.
        id: The column that identifies the rows, by name or position; ``False`` to ignore any.
        separator: The character between the cells of a CSV file.
        key: The array to take from a file of several, the column of the labels, or the columns of outputs:
            names or patterns such as ``prob_*``, with commas between them.
        key_is_default: Whether the key was given for all the files, and so need not suit this one.
        groups: The column, beside the labels, of each row's group.
        frame: A data frame that is read in place of the file.
        typed_prefix: If the settings were typed on a command line, what their names start with there.
    """

    path: Path
    owner: str
    _: KW_ONLY
    header: bool | None = None
    id: str | int | None = None
    separator: str | None = None
    key: str | None = None
    key_is_default: bool = False
    groups: str | None = None
    frame: "DataFrame | None" = field(default=None, compare=False, repr=False)
    typed_prefix: str | None = None

    def __post_init__(self) -> None:
        if self.header is not None and not isinstance(self.header, bool):
            raise self.refusal(f"{self.setting('header')} must be true or false, not {self.header!r}.")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise self.refusal(
                f'{self.setting("separator")} must be one character, such as ";" or "\\t", '
                f"not {self.separator!r}."
            )

    def __str__(self) -> str:
        return f"{self.owner} ({self.path})"

    def setting(self, name: str, value: str | None = None) -> str:
        """One of the file's settings as its user would write it, for a message.

        >>> File(Path("y.csv"), "Labels").setting("id", "0")
        '`id: 0`'
        >>> File(Path("y.csv"), "Labels", typed_prefix="labels_").setting("id", "0")
        '`labels_id=0`'
        """
        if self.typed_prefix is not None:
            return f"`{self.typed_prefix}{name}={value or ''}`"
        return f"`{name}`" if value is None else f"`{name}: {value}`"

    @property
    def layout_settings(self) -> str:
        """The settings that say how a text file is laid out, for a message."""
        return f"{self.setting('header')}, {self.setting('id')} or {self.setting('separator')}"

    def refusal(self, reason: str) -> LogifoldError:
        """An error that names the chart and the file."""
        return LogifoldError(f"{self}: {reason}")

    def require(self) -> None:
        """Refuse a file that is missing or of no known format."""
        with self.reading():
            if not self.path.is_file():
                raise self.refusal("there is no such file. Correct the path.")
        if self.format is None:
            raise self.refusal(f"the format is unknown. Save the file as one of {', '.join(FORMATS)}.")

    @property
    def format(self) -> str | None:
        """The format that the suffix stands for."""
        return "Parquet" if self.frame is not None else FORMATS.get(self.path.suffix.lower())

    @property
    def is_table(self) -> bool:
        """Whether the file has columns, which may have names."""
        return self.format in ("CSV", "Parquet")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn a library's failure to read the file into a refusal."""
        try:
            yield
        except (LogifoldError, ImportError):
            raise
        except UnicodeDecodeError as error:
            remedy = "the text is not UTF-8. Save it as UTF-8 (in Excel, 'CSV UTF-8')."
            raise self.refusal(remedy if self.format == "CSV" else self._damage(error)) from error
        except PermissionError as error:
            raise self.refusal("there is no permission to read the file. Make it readable.") from error
        # The libraries meet damaged bytes with errors of nearly every type.
        except Exception as error:
            raise self.refusal(self._damage(error)) from error

    def _damage(self, error: Exception) -> str:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        return f"the file is damaged, or is not {self.format} ({cause}). Save or copy it again."
