"""The marks with which other trainers say whether a turn is to be learned."""

from tunesmith.data.formats.fields import Fields, flag_of

_LEARN = ("weight", "loss", "train", "training", "trainable", "learn", "label", "compute_loss")
_LEARN_WEIGHTS = ("loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "train_weight")
_LEARN_PHRASES = ("train_on", "should_train", "do_train", "is_trainable", "has_loss", "use_loss")
_IGNORE = ("mask", "masked", "is_masked", "ignore", "skip", "no_loss", "no_train", "do_not_train")
# Each mark, and the value of it that means "learn this".
_MARKS = {key: key not in _IGNORE for key in _LEARN + _LEARN_WEIGHTS + _LEARN_PHRASES + _IGNORE}


def marks_of(fields: Fields) -> dict[str, bool]:
    """Each mark among these fields, and whether it says to learn. A weight of 0.5 is no mark."""
    flags = ((key, flag_of(value)) for key, value in fields.items() if key in _MARKS)
    return {key: flag == _MARKS[key] for key, flag in flags if flag is not None}


def is_learned(fields: Fields) -> bool:
    """Whether no mark among these fields says to leave their text out of the loss."""
    return all(marks_of(fields).values())
