"""Writing a run's system prompt, tools and date into its chat template, for other programs.

The result keeps to the part of Jinja that llama.cpp and transformers.js also understand.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date

from tunesmith.data.formats.content import Json

_DATE_DIRECTIVE = re.compile(r"%-?[aAbBdejmyYHIMSp]")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def with_defaults(
    template: str, system: Json | None, tools: Sequence[Json], day: date | None
) -> str:
    """`template`, made to add the turn `system` and `tools` to a chat that brings none."""
    header = ""
    if system:
        header += (
            "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}"
            f"{{%- set messages = [{_literal(system)}] + messages | list %}}{{%- endif %}}"
        )
    if tools:
        header += (
            "{%- if tools is not defined or tools is none %}"
            f"{{%- set tools = {_literal(tools)} %}}{{%- endif %}}"
        )
    if day:
        directives = sorted(set(_DATE_DIRECTIVE.findall(template)))
        filled = "".join(f'.replace("{one}", "{day.strftime(one)}")' for one in directives)
        header += f"{{%- macro strftime_now(format) %}}{{{{- format{filled} -}}}}{{%- endmacro %}}"
    # After a block's end tag, Jinja would drop a newline that the template begins with.
    return f'{header}{{{{- "" }}}}{template}' if header else template


def _literal(value: object) -> str:
    """A JSON value as a Jinja expression, in which text stays text."""
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        pairs = (f"{_literal(key)}: {_literal(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, Sequence):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value)
