"""The names in a run folder."""

RESULTS = {"lora": "adapter", "full": "model"}
CONFIG, SUMMARY = "config.yaml", "summary.json"
MARKER = ".tunesmith-run"  # it holds a name that no other run has
LOCK = ".tunesmith-lock"
CHECKPOINTS, PINNED = "checkpoints", "pinned.json"
WINDOWS = "tokens/windows"

# In the order of deletion: wherever that is cut short, what is left is no longer a run.
OURS = (CONFIG, SUMMARY, *RESULTS.values(), CHECKPOINTS, "tokens", "architecture")
OURS += ("metrics.jsonl", "tensorboard", "run.log", "answers.json", "report.html", PINNED)
