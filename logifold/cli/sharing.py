"""Copying members from the runs beside this one, so that nothing is trained twice."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from logifold.cli.config import RunSettings, TrainingData
from logifold.cli.trainers import make_trainer, trainer_arguments
from logifold.data.images import ImageData, Images
from logifold.errors import LogifoldError, listing
from logifold.evolution.engine.training import Training
from logifold.files import fingerprint, tensor_digest
from logifold.members.member import Member
from logifold.members.runner import Runner
from logifold.society.admitting import Answers, admit
from logifold.society.keep import Keep
from logifold.society.series import Series
from logifold.society.society import Society
from logifold.training.recipe import Recipe
from logifold.voting.targets import owners, resolve_targets

T = TypeVar("T")
#: The Trainer's arguments that change how a run looks but not what it learns.
_COSMETIC = ("enable_progress_bar", "enable_model_summary", "log_every_n_steps", "profiler")


@dataclass(frozen=True)
class Plan:
    """One chart with nothing left out. Equal plans on equal data are the same run."""

    name: str
    targets: list[list[Any]]
    network: dict[str, Any]
    epochs: int
    recipe: Recipe
    keep: Any
    training: TrainingData
    #: Harvest's `average`, `views`, `heads` and `metric`.
    options: dict[str, Any]

    @property
    def is_shareable(self) -> bool:
        """Whether its members are only epochs chosen by accuracy, which is all that a copy reproduces."""
        return not any(self.options.values())


def learning_arguments(settings: RunSettings) -> dict[str, Any]:
    """The Trainer's arguments that may change what a chart learns."""
    return {key: value for key, value in settings.trainer.items() if key not in _COSMETIC}


def mark_finished(society: Society, key: str, name: str) -> None:
    """Write down that a chart, a step or an inclusion need not be done again."""
    with society.edit_note("finished") as finished:
        finished[key] = name


def _content(images: Images) -> str:
    """A digest of the rows themselves, since two files of one name give their rows the same ids."""
    names = [images.classes[label] for label in images.labels.tolist()]
    return fingerprint([tensor_digest(images.images.permute(0, 2, 3, 1)), names, images.sample_ids])


class Sharing:
    """One run's dealings with other societies, which it only reads.

    A society's note ``plans`` tells, for each chart that it has finished, everything that its weights depend
    on. So a copy is what training would have given, whatever other classes either society has.
    """

    def __init__(self, society: Society, data: ImageData, settings: RunSettings) -> None:
        self.society = society
        self.data = data
        self.settings = settings

    def agree(self, action: Callable[[], T]) -> T:
        """Act on rank 0, even before the other ranks have been started."""
        return self._training.on_rank_zero(action)

    def record(self, plan: Plan, run_id: str, seconds: float) -> None:
        """Let other runs find a finished chart."""
        if not plan.is_shareable:
            return
        epochs = [member.epoch for member in self.society.members.values() if member.run_id == run_id]
        entry = {"run_id": run_id, "seconds": round(seconds, 3), "epochs": epochs, "keep": plan.keep}
        key = self._key(plan)
        with self.society.edit_note("plans") as plans:
            plans[key] = entry | {"validation": self._validation, "metric": plan.options["metric"]}

    def copy_chart(self, plan: Plan, run_id: str) -> Society | None:
        """Copy the chart from a run in a folder beside this one, if any has it. Returns its society."""
        key = self._key(plan)
        keep = Keep.parse(plan.keep, self.settings.metric)
        for header in sorted(self.settings.folder.resolve().parent.glob("*/society/society.json")):
            # A neighbour that is damaged, unreadable or of a newer format only means training after all.
            source = self.society
            members = list[Member]()
            entry = dict[str, Any]()
            with suppress(LogifoldError, OSError):
                source = Society(header.parent)
                entry = source.read_note("plans").get(key, {})
                members = self._usable(source, entry, plan) if entry else []
            if not members:
                continue
            series = Series(self.society, plan.name, run_id, keep)
            runner = self._runner(source)
            copied = {member.tag for member in self.society.members.values() if member.run_id == run_id}
            for member in members:
                if member.tag not in copied:
                    answers = self._answers(source, runner, member, entry["validation"] == self._validation)
                    series.offer(member, answers, [source.weights(member)])
            self.record(plan, run_id, entry["seconds"])
            return source
        return None

    def include(self, name: str, source: Society, theirs: ImageData) -> None:
        """Add another society's active members as the run ``name``, answering on this validation set."""

        def copy() -> None:
            runner = self._runner(source)
            has_same_rows = _content(theirs.val) == self._validation
            members = source.members
            for member in (members[active] for active in source.active):
                parents = [f"{name}/{parent}" for parent in member.lineage.parents]
                renamed = replace(
                    member,
                    name=f"{name}/{member.name}",
                    run=name,
                    label=member.label and f"{name}/{member.label}",
                    lineage=replace(member.lineage, parents=parents),
                )
                weights = [source.read_tensors(body.weights) for body in member.bodies]
                admit(
                    self.society,
                    renamed,
                    self._answers(source, runner, member, has_same_rows),
                    weights,
                    quiet=True,
                )
            mark_finished(self.society, f"include {name}", name)

        self.agree(copy)

    @cached_property
    def _training(self) -> Training:
        return Training(self.data, trainer=trainer_arguments(self.settings.trainer))

    @cached_property
    def _validation(self) -> str:
        return _content(self.data.val)

    def _key(self, plan: Plan) -> str:
        classes = self.data.classes
        data = plan.training.batching(self.data)
        owner = owners(resolve_targets(classes, plan.targets, plan.name), len(classes))
        home = data.train.select(owner[data.train.labels] >= 0)
        # The name counts, since it seeds the chart. Which epochs are kept changes none of them.
        asked = {
            key: value for key, value in asdict(plan).items() if key not in ("keep", "training", "options")
        }
        batches = [plan.training.rows, data.batch_size, data.shift, data.flip, data.cutout]
        arguments = learning_arguments(self.settings)
        return fingerprint([asked, batches, _content(home), self.settings.seed, arguments])

    def _usable(self, source: Society, entry: dict[str, Any], plan: Plan) -> list[Member]:
        """The epochs from which this run would choose, or none if the source has lost any of them."""
        choice = entry["keep"], entry.get("metric"), entry["validation"]
        same_choice = choice == (plan.keep, plan.options["metric"], self._validation)
        admitted = filter(Keep.parse(plan.keep, self.settings.metric).admits, range(plan.epochs))
        wanted = set(entry["epochs"] if same_choice else admitted)
        run = (member for member in source.members.values() if member.run_id == entry["run_id"])
        members = [member for member in run if member.epoch in wanted and not member.is_pruned]
        whole = {member.epoch for member in members} == wanted and all(map(source.is_whole, members))
        return members if whole else []

    def _runner(self, source: Society) -> Runner:
        return Runner(source, device=make_trainer(self.settings.trainer).strategy.root_device)

    def _answers(self, source: Society, runner: Runner, member: Member, same_rows: bool) -> Answers:
        is_trained = same_rows and source.was_trained([member])
        if same_rows:
            known = source.evidence([member.name]).logits[member.name]
        else:
            known = runner.logits(member, (images for images, _ in self.data.val_dataloader())).cpu()
        return Answers(known, self.data.val.labels, self.data.val.sample_ids, is_trained)


def require_includable(name: str, theirs: ImageData, data: ImageData) -> None:
    """Refuse a society that cannot answer these images, or that has seen rows which this run holds out."""
    if theirs.shape != data.shape:
        raise LogifoldError(
            f"The included {name!r} takes images shaped {theirs.shape}, not {data.shape}. "
            "Give both configs the same `data.size` and `data.channels`."
        )
    for split, held_out in (("train", (data.val, data.test)), ("val", (data.test,))):
        own = [sample for images in held_out for sample in images.sample_ids]
        if leaked := _common(getattr(theirs, split).sample_ids, own):
            raise LogifoldError(
                f"The included {name!r} has {listing(leaked, 3)} in its {split} split, which this run "
                "holds out. Split the data set in the same way in both configs."
            )


def _common(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """The samples in both. In a union, a folder's ids start with its name, which they lack alone."""

    def bare(samples: Sequence[str]) -> set[str]:
        return {sample.partition("/")[2] for sample in samples}

    return sorted(set(first) & (set(second) | bare(second)) | bare(first) & set(second))
