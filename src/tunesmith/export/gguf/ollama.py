"""Ollama's Modelfile."""

from tunesmith.export.gguf.go_template import go_template
from tunesmith.export.metadata import Metadata

HEADER = "# Written by tunesmith. Use it with: ollama create NAME -f THIS_FILE\n"

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}  # as transformers has them


def modelfile(file: str, metadata: Metadata, system: str | None) -> str:
    """The Modelfile for a GGUF `file`: its template, stop tokens and sampling parameters."""
    chat = metadata.chat
    template = go_template(chat, system) if metadata.chats else "{{ .Prompt }}"
    lines = [f"FROM ./{file}", f'TEMPLATE """{template}"""']
    stops = [chat.tokenizer.decode([id_]) for id_ in metadata.stop_ids]
    quotable = (stop for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop)
    lines += [f'PARAMETER stop "{stop}"' for stop in quotable]
    # Ollama's own defaults sample, and punish a token for having been in the prompt.
    own = metadata.base.repository.read_json("generation_config.json")
    sampling = {key: own.get(key, usual) for key, usual in _SAMPLING.items()}
    sampling = (sampling if own.get("do_sample") else {"temperature": 0}) | {"repeat_penalty": 1}
    lines += [
        f"PARAMETER {key} {value}" for key, value in sampling.items() if type(value) in (int, float)
    ]
    return HEADER + "\n".join(lines) + "\n"
