"""Read every file of a society and name what is damaged. The status is 2 if anything is."""

from dataclasses import dataclass

from logifold.errors import DamageError

ARGUMENTS = ("SOCIETY",)


@dataclass
class Settings:
    pass


def main(path: str, overrides: list[str]) -> None:
    from logifold.society.society import Society

    society = Society(path)
    if problems := society.check():
        raise DamageError("\n  ".join([f"The society at {path} is damaged:", *problems]))
    print(f"The society at {path} is whole: {len(society)} members.")
