"""`predict`: a reply to each row of some data."""

from typing import Unpack

from tunesmith import storage
from tunesmith.config import PredictOptions, RowOptions
from tunesmith.config.keywords import PredictKeywords
from tunesmith.data.sources.find import Data, PathLike
from tunesmith.prediction import labels
from tunesmith.prediction.job import Predictions, PredictJob
from tunesmith.prediction.rows import PromptRows
from tunesmith.reports import terminal
from tunesmith.runs.folder import require_finished
from tunesmith.setup.saved_model import SavedModel


@terminal.showing()
def predict(
    target: PathLike, data: Data, output: PathLike, **options: Unpack[PredictKeywords]
) -> Predictions:
    """Write the rows of `data` to the file `output`, each with the reply as its `prediction`.

    If it is stopped, the same call goes on from there.
    """
    given = PredictOptions.parse(options)
    model = SavedModel.open(target, given)
    require_finished(model.name)
    trained = model.prompting.with_system(given.system)
    chosen = given.select(RowOptions).replace(system=trained.system)
    choices = labels.choices_for(chosen, model.chat, model.run)
    rows = PromptRows(data, chosen, trained, model.chat.processor is not None)
    job = PredictJob(model.target, model.chat, rows, chosen, choices)
    return job.run(lambda: model.loaded, storage.local_path(output))
