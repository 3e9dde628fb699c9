"""mlx-lm as its users call it. These run in the exporter's helper process, which has no torch."""

import contextlib
import io
import shlex
import sys

import numpy as np


def log_probabilities(model, adapter, ids):
    """[tokens, vocabulary], in the dtype of the weights."""
    import mlx.core as mx
    import mlx_lm

    loaded, _ = mlx_lm.load(str(model), adapter_path=adapter)
    logits = loaded(mx.array([ids]))[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, -1, keepdims=True))


def printed(code, folder):
    """What a card's command or Python code prints when it is run in `folder`."""
    import mlx_lm

    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        if code.startswith("mlx_lm.generate "):
            sys.argv = [*shlex.split(code), "--verbose", "false"]
            sys.modules[mlx_lm.generate.__module__].main()
        else:
            exec(code, {})
    return output.getvalue().strip()
