"""Which files are source code, and how each kind writes a comment."""

from pathlib import PurePath

_COMMENTS = {
    "# {}": "py pyi pyx rb sh bash zsh pl r jl ex exs nim tf ps1 cmake nix",
    "// {}": "c h cc cpp cxx hpp cu cs java kt kts scala go rs swift m mm js jsx mjs cjs ts tsx "
    "php dart zig groovy proto sol scss v sv",
    "-- {}": "sql lua hs elm vhd",
    "; {}": "clj lisp el scm asm",
    "% {}": "erl",
    "! {}": "f90",
    "(* {} *)": "ml fs",
    "/* {} */": "css",
    "<!-- {} -->": "vue svelte",
}
_OF_SUFFIX = {f".{suffix}": form for form, names in _COMMENTS.items() for suffix in names.split()}
_MARKUP = {".html", ".htm", ".xml", ".md"}


def is_code(name: str) -> bool:
    return PurePath(name).suffix.lower() in _OF_SUFFIX


def heading(path: str) -> str:
    """Return a file's path as a comment in its language, on a line of its own."""
    suffix = PurePath(path).suffix.lower()
    form = _OF_SUFFIX.get(suffix, "<!-- {} -->" if suffix in _MARKUP else "# {}")
    return form.format(" ".join(path.encode(errors="replace").decode().splitlines())) + "\n"
