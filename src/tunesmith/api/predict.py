"""`predict`: a reply to each row of some data."""

from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack, overload

from tunesmith import storage
from tunesmith.config import DataOptions, PredictOptions
from tunesmith.config.keywords import PredictKeywords
from tunesmith.data.sources.find import Data, PathLike, require_sources
from tunesmith.errors import ConfigError
from tunesmith.prediction.rows import READING
from tunesmith.prediction.writers import WRITERS
from tunesmith.reports import terminal

if TYPE_CHECKING:
    from tunesmith.prediction.job import Predictions


class _Columnar(Protocol):
    """A pandas data frame, a Hugging Face dataset or an Arrow table."""

    @property
    def shape(self) -> tuple[int, int]: ...


Table = TypeVar("Table", bound=_Columnar)


@overload
def predict(
    target: PathLike, data: Data, output: PathLike, **options: Unpack[PredictKeywords]
) -> "Predictions": ...
@overload
def predict(
    target: PathLike, data: Table, output: None = None, **options: Unpack[PredictKeywords]
) -> Table: ...
@overload
def predict(
    target: PathLike, data: Data, output: None = None, **options: Unpack[PredictKeywords]
) -> list[dict[str, Any]]: ...
@terminal.showing()
def predict(
    target: PathLike, data: Any, output: PathLike | None = None, **options: Unpack[PredictKeywords]
) -> "Predictions | Table | list[dict[str, Any]]":
    """Add the model's reply to each row of `data`, in the column `prediction`.

    With `output`, the rows go to that file, and a stopped call goes on from where it was.
    Without it, a data frame, a dataset or an Arrow table comes back as a new one of its type, and
    other data as a list of dicts.
    """
    given = PredictOptions.parse(options)
    sources = require_sources(data, DataOptions.parse({name: given[name] for name in READING}))
    path = None if output is None else storage.local_path(output)
    if path and path.suffix.lower() not in WRITERS:
        remedy = f"End its name in one of {', '.join(WRITERS)}."
        raise ConfigError(f"{path}: this type of file cannot be written.", remedy)
    from tunesmith.prediction.job import PredictJob
    from tunesmith.setup.saved_model import SavedModel

    job = PredictJob(SavedModel.open(target, given), data, sources, given)
    return job.write(path) if path else job.collect()
