"""The names of the files and folders in a run folder."""

CONFIG = "config.yaml"  # written when the run begins
SUMMARY = "summary.json"  # written when it has finished
MARKER = ".tunesmith-run"  # holds an id that no other run has
LOCK, GITIGNORE = ".tunesmith-lock", ".gitignore"
RESULTS = {"lora": "adapter", "full": "model"}  # by method
LESSONS = "lessons"  # the user may edit them, so no new run clears them
CHECKPOINTS, PINNED = "checkpoints", "pinned.json"
INITIAL_ADAPTER, TRACKERS = "initial_adapter", "trackers"
REFERENCE, TEACHER, ROLLOUTS = "reference.safetensors", "tokens/teacher", "rollouts.json"
WINDOWS = "tokens/windows"  # a stream's tokens, on their way to the workers
SCHEMA = "answer-schema.json"  # if the answers are JSON
BEST = "best"  # in `checkpoints`, and in each checkpoint, so that one is enough to resume from
EARLIER = f"{CHECKPOINTS}/result-"  # and a step: the result that a run had before it was lengthened

_WEIGHTS_AND_DATA = (*RESULTS.values(), CHECKPOINTS, "tokens", "architecture", INITIAL_ADAPTER)
_LOGS = ("metrics.jsonl", "before.jsonl", "tensorboard", "run.log", "answers.json", "report.html")
# All that a new run deletes. The config goes first, so that what a crash leaves is no longer a run.
OURS = (CONFIG, SUMMARY, *_WEIGHTS_AND_DATA, *_LOGS, SCHEMA, PINNED, REFERENCE, ROLLOUTS, TRACKERS)
