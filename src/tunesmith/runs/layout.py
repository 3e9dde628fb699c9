"""The names in a run folder."""

RESULTS = {"lora": "adapter", "full": "model"}
CONFIG, SUMMARY = "config.yaml", "summary.json"
MARKER = ".tunesmith-run"  # it holds a name that no other run has
LOCK, GITIGNORE = ".tunesmith-lock", ".gitignore"
LESSONS = "lessons"  # the user may edit them, so no new run clears them
CHECKPOINTS, PINNED = "checkpoints", "pinned.json"
WINDOWS = "tokens/windows"
INITIAL_ADAPTER = "initial_adapter"
REFERENCE, TEACHER, ROLLOUTS = "reference.safetensors", "tokens/teacher", "rollouts.json"
TRACKERS = "trackers"
BEST = "best"  # in `checkpoints`, and in each checkpoint, so that one is enough to resume from
EARLIER = f"{CHECKPOINTS}/result-"  # and a step: the result that a run had before it was lengthened

# In the order of deletion: wherever that is cut short, what is left is no longer a run.
OURS = (CONFIG, SUMMARY, *RESULTS.values(), CHECKPOINTS, "tokens", "architecture")
OURS += (
    "metrics.jsonl",
    "before.jsonl",
    "tensorboard",
    "run.log",
    "answers.json",
    "report.html",
    PINNED,
)
OURS += (INITIAL_ADAPTER, REFERENCE, ROLLOUTS, TRACKERS)
