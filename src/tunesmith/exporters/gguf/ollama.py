"""Ollama's Modelfile."""

from tunesmith.exporters.gguf.go_template import go_template
from tunesmith.exporters.metadata import Metadata

HEADER = "# Written by tunesmith. Use it with: ollama create NAME -f THIS_FILE\n"

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}  # as transformers has them
_USUAL_CONTEXT = 4096  # past which Ollama cuts a prompt without a word


def modelfile(file: str, metadata: Metadata) -> str:
    """The Modelfile for a GGUF `file`: its template, stop tokens and sampling parameters."""
    chat = metadata.chat
    template = go_template(chat, metadata.prompting) if metadata.chats else "{{ .Prompt }}"
    lines = [f"FROM ./{file}", f'TEMPLATE """{template}"""']
    stops = [chat.tokenizer.decode([id_]) for id_ in metadata.stop_ids]
    quotable = (stop for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop)
    lines += [f'PARAMETER stop "{stop}"' for stop in quotable]
    # Ollama's own defaults sample, and punish a token for having been in the prompt.
    own = metadata.base.repository.read_json("generation_config.json")
    sampling = {key: own.get(key, usual) for key, usual in _SAMPLING.items()}
    samples = own.get("do_sample") and not metadata.is_greedy
    sampling = (sampling if samples else {"temperature": 0}) | {"repeat_penalty": 1}
    if (longest := metadata.prompting.max_length or 0) > _USUAL_CONTEXT:
        sampling["num_ctx"] = longest
    lines += [
        f"PARAMETER {key} {value}" for key, value in sampling.items() if type(value) in (int, float)
    ]
    return HEADER + "\n".join(lines) + "\n"
