"""Forwards the import paths of earlier releases, which programs and pickles still name."""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

#: An old package, a new one, and the modules that moved between them, as ``old:new`` where renamed too.
_MOVES = """
cli runs building charts growing:steps origin:data_record profiles settings sharing trainers loggers finishing
cli.commands cli.commands.serving compress export
cli.commands cli.commands.voting vote evaluate predict
logic logic.geometry cells feasibility
models models networks:building
models models.calling answering:call
models models.reference classifier fast plain resnet vision
society . files pools
society society.admission adding joining checkpoints state_dicts estimators saved_outputs mapping extension
society society.inference networks:loading chunk bodies
society society.rows loaders
society society.storage store tensors validation damage
society voting labels
society.pools pools manifest pool labels outputs
training society.admission keep
training training.wandb artifacts dashboards workspace
voting voting.cascade cascade_stage:stage
voting voting.promise guarantees:certificate conformal
voting voting.refined tree walk
"""
MOVED = {
    f"logifold.{old}.{name.split(':')[0]}": f"logifold.{new}.{name.split(':')[-1]}".replace("...", ".")
    for old, new, *names in map(str.split, _MOVES.strip().splitlines())
    for name in names
}


class _Forwarder(Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.insert(0, _Forwarder())
