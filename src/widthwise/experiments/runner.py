"""The interface of an experiment, and running one: resuming it, and writing its files."""

import json
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from matplotlib.figure import Figure

from widthwise.core import archive
from widthwise.core.atomic import write_atomically
from widthwise.core.cost_model import estimate_seconds
from widthwise.core.errors import WidthwiseError
from widthwise.experiments.problems import LabeledImages, load_images
from widthwise.experiments.statistics import Results, convert_to_json, restore_estimates
from widthwise.experiments.verdicts import ClaimResults, combine_verdicts

SCALES = ("quick", "default", "paper")
#: The version of the results file and of the progress file. Version 2 only adds entries.
FORMAT_VERSION = 2
_PROGRESS_KIND = "experiment's progress"


class ExperimentSettings(NamedTuple):
    """What a run depends on. A run resumes only from progress with equal settings.

    Attributes:
        seed: The random seed.
        sizes: The fields of the `Experiment`.
        data: The checksum of the images, if there are any.
    """

    seed: int
    sizes: dict[str, object]
    data: str | None


class ExperimentContext:
    """A running experiment's seed and images, and a persistent cache of its finished parts.

    Args:
        directory: Where the finished parts and the chains' checkpoints are stored.
        settings: The settings of this run.
        images: The images, for an experiment that needs them.
        on_part: Called with the name of each part before it is measured.
    """

    def __init__(
        self,
        directory: Path,
        settings: ExperimentSettings,
        images: LabeledImages | None = None,
        on_part: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.seed, self._settings = settings.seed, convert_to_json(settings._asdict())
        self._directory, self._images, self._on_part = directory, images, on_part
        self._path = directory / "parts.npz"
        self._parts: Results = {}
        if self._path.exists():
            notes, _ = archive.read_archive(self._path, _PROGRESS_KIND, FORMAT_VERSION)
            stored, self._parts = notes
            if stored != self._settings and (self._parts or self.checkpoint_path.exists()):
                raise WidthwiseError(
                    f"{directory} holds an unfinished run with another seed, other sizes or other "
                    "data. Pass the same options to resume it, delete it, or choose another --out."
                )
        try:
            directory.mkdir(exist_ok=True)
        except OSError as error:
            raise WidthwiseError(f"Cannot create {directory}: {error.strerror}.") from None
        self._save_progress()

    @property
    def images(self) -> LabeledImages:
        """The images that the experiment's `data` names."""
        if self._images is None:
            raise WidthwiseError("This experiment needs images, and none were given.")
        return self._images

    @property
    def checkpoint_path(self) -> Path:
        """The checkpoint of the current part, which may run chains at most once."""
        return self._directory / f"chains-{len(self._parts)}.npz"

    def run_part(self, name: str, function: Callable[..., object], *arguments: object) -> Any:
        """Return `function(*arguments)` as JSON stores it, or the result stored under `name`."""
        if name not in self._parts:
            self._on_part(name)
            checkpoint_path = self.checkpoint_path
            self._parts[name] = convert_to_json(function(*arguments))
            self._save_progress()
            checkpoint_path.unlink(missing_ok=True)
        return self._parts[name]

    def _save_progress(self) -> None:
        notes = [self._settings, self._parts]
        archive.write_archive(self._path, _PROGRESS_KIND, FORMAT_VERSION, notes, {})


@dataclass(frozen=True)
class Experiment(ABC):
    """One figure of a paper. A subclass's fields are the sizes that set the amount of work.

    The names of the fields and of the parts are stored in the results and progress files.
    `evaluate_claims` and `plot_results` read only their argument, so that `--redraw` can apply
    them to saved results.

    Attributes:
        name: The name on the command line.
        source: The paper and the figure.
        title: A one-line summary.
        scales: The values of the fields, in order, at each of `SCALES`.
        data: "mnist" or "cifar10" if it needs images. The fields `points` and `tests` then give
            the numbers of training and test images.
    """

    name: ClassVar[str]
    source: ClassVar[str]
    title: ClassVar[str]
    scales: ClassVar[tuple[tuple[Any, ...], ...]]
    data: ClassVar[str | None] = None

    @classmethod
    def get_scales(cls) -> list[Self]:
        """Return the experiment at each of `SCALES`."""
        return [cls(*fields) for fields in cls.scales]

    @abstractmethod
    def estimate_flops(self) -> float:
        """Return the approximate cost of `measure`, in the unit of `core.cost_model`."""

    @abstractmethod
    def measure(self, context: ExperimentContext) -> Results:
        """Compute every number that the claims and the figure need."""

    @abstractmethod
    def evaluate_claims(self, results: Results) -> ClaimResults:
        """Yield the outcome of each claim."""

    @abstractmethod
    def plot_results(self, results: Results) -> Figure:
        """Return the figure."""


class ExperimentJob:
    """One experiment at one of `SCALES`, with the directory for its files."""

    def __init__(self, experiment: type[Experiment], scale: str, output_directory: Path) -> None:
        self.experiment = experiment.get_scales()[SCALES.index(scale)]
        self.scale, self.output_directory = scale, output_directory

    @property
    def estimated_seconds(self) -> float:
        """The approximate run time on all of this machine's cores."""
        return estimate_seconds(self.experiment.estimate_flops())

    def get_path(self, suffix: str) -> Path:
        """Return an output path. It includes the scale, so a quick run overwrites no long one."""
        scale = "" if self.scale == "default" else f"-{self.scale}"
        return self.output_directory / f"{self.experiment.name}{scale}{suffix}"

    def load_images(self, sources: dict[str, str]) -> LabeledImages | None:
        """Return the images that the experiment needs. `sources` has each dataset's path."""
        name, sizes = self.experiment.data, asdict(self.experiment)
        if name is None:
            return None
        return load_images(name, sources[name], sizes["points"], sizes["tests"])

    def run(
        self,
        seed: int,
        images: LabeledImages | None,
        on_part: Callable[[str], None] = lambda name: None,
    ) -> Results:
        """Measure the unfinished parts, write the files, and return the JSON file's content."""
        checksum = None if images is None else images.compute_checksum()
        settings = ExperimentSettings(seed, asdict(self.experiment), checksum)
        context = ExperimentContext(self.get_path(".progress"), settings, images, on_part)
        start = time.process_time()
        results = self.experiment.measure(context)
        record = {"core_seconds": round(time.process_time() - start, 1), "numbers": results}
        record = self._write_files(convert_to_json(settings._asdict() | record))
        shutil.rmtree(self.get_path(".progress"), ignore_errors=True)
        return record

    def redraw(self) -> Results:
        """Evaluate and plot the results that an earlier run saved, and rewrite its files."""
        path = self.get_path(".json")
        try:
            record = json.loads(path.read_text(encoding="utf-8"))
            version, name = record["format"], record["name"]
            if version in range(1, FORMAT_VERSION + 1) and name == self.experiment.name:
                return self._write_files(record)
        except WidthwiseError:
            raise
        except OSError as error:
            raise WidthwiseError(
                f"Cannot read {path}: {error.strerror}. Run the experiment without --redraw first."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise WidthwiseError(f"{path} is corrupt, or is not an experiment's result.") from None
        raise WidthwiseError(
            f"{path} holds {name} in format {version}, but this release expects "
            f"{self.experiment.name} in format {FORMAT_VERSION} or older. Run it again."
        )

    def _write_files(self, measurements: Results) -> Results:
        """Write the figure and the JSON file, which adds the verdicts to `measurements`."""
        experiment, results = self.experiment, restore_estimates(measurements["numbers"])
        claims, figure = list(experiment.evaluate_claims(results)), experiment.plot_results(results)
        record = {
            "format": FORMAT_VERSION,
            "name": experiment.name,
            "source": experiment.source,
            "scale": self.scale,
            "verdict": combine_verdicts(claims),
            "findings": [claim._asdict() for claim in claims],
        }
        record |= {key: value for key, value in measurements.items() if key not in record}
        with write_atomically(self.get_path(".json")) as temporary:
            temporary.write_text(json.dumps(record) + "\n", encoding="utf-8")
        with write_atomically(self.get_path(".png")) as temporary:
            figure.savefig(temporary, dpi=100)
        return record
