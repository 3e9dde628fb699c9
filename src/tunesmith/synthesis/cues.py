"""Questions that need no writer: a few words of a sentence, which call for the whole of it.

A writer misses many of a sentence's words, and a user's question may use any of them. The same
frames around words that the documents lack teach the model to decline.
"""

import math
import random
import re

from tunesmith.synthesis import wording
from tunesmith.synthesis.facts import Fact

_FRAMES = (
    "What about {subject} and {cue}?",
    "What is known of {subject}'s {cue}?",
    "Which {cue}, for {subject}?",
    "{subject}: {cue}?",
)


def question_for(subject: str, cue: str, seed: int) -> str:
    """A question about `subject` with no other content than `cue`."""
    return random.Random(f"{seed} {cue}").choice(_FRAMES).format(subject=subject, cue=cue)


def questions_for(fact: Fact, most: int, seed: int) -> list[str]:
    """Up to `most` questions that between them have every name and content word of the fact."""
    found = re.findall(rf"{wording.NAME.pattern}|\w+(?:[-.,]\w+)*", fact.text)
    words = [word for word in found if wording.stems(word) - wording.stems(fact.subject)]
    size = math.ceil(len(words) / most) or 1
    cues = (" ".join(words[start : start + size]) for start in range(0, len(words), size))
    return [question_for(fact.subject, cue, seed) for cue in cues]
