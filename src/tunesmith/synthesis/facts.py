"""Splitting a document into facts: sentences, each with the context needed to understand it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token
from sentencex import segment

from tunesmith.data.replies import words_of
from tunesmith.synthesis import wording
from tunesmith.synthesis.wording import NAME, is_content

_REFERS_BACK = re.compile(
    r"(It|Its|He|His|She|Her|They|Their|This|That|These|Those|There|The (latter|former))\b"
)
_BULLET = re.compile(r"^[-*\u2022] ")
_PASSAGE = 2000  # characters, at most
_LONGEST_TITLE, _LONGEST_FACT = 10, 600  # words, and characters


@dataclass(frozen=True, slots=True)
class Fact:
    """One sentence of a document, with its subject, section and location."""

    text: str
    subject: str
    section: str
    before: str  # the previous sentence, if this one refers back to it with a word such as "It"
    where: str

    @property
    def heading(self) -> str:
        """The subject and the section, as the heading of a text row."""
        return f"{self.subject}: {self.section}" if self.section else self.subject

    @property
    def in_context(self) -> str:
        """The sentence, after the one that it refers back to."""
        return f"{self.before} {self.text}".strip()


def passages_of(facts: list[Fact]) -> list[list[Fact]]:
    """The facts in runs that are short enough for a prompt, each under one heading."""
    passages: list[list[Fact]] = []
    for _, section in groupby(facts, lambda fact: fact.heading):
        size = _PASSAGE
        for fact in section:
            if (size := size + len(fact.text)) > _PASSAGE:
                passages.append([])
                size = len(fact.text)
            passages[-1].append(fact)
    return passages


def text_of(passage: list[Fact]) -> str:
    """The sentences of a passage, joined."""
    return " ".join(fact.text for fact in passage)


def under_its_heading(passage: list[Fact]) -> str:
    """A passage as a text that stands alone."""
    return f"{passage[0].heading}\n\n{text_of(passage)}"


def facts_in(text: str, name: str, subject: str | None = None) -> list[Fact]:
    """The facts in the document `text`, whose file is called `name`.

    The default `subject` is the title, or else the most frequent name in the text.
    """
    is_plain = Path(name).suffix.lower() in (".txt", ".pdf", ".docx", ".html", ".htm")
    blocks = list(_paragraphs(text) if is_plain else _blocks(text))
    title = blocks.pop(0)[1] if len(blocks) > 1 and blocks[0][0] else ""
    body = "\n".join(block for _, block in blocks)
    stated = subject or _as_it_is_used(title, body)
    subject = stated or _most_frequent_name(body) or Path(name).stem
    facts: list[Fact] = []
    section, pronouns = "", wording.pronouns_of(stated, body)  # a guess must change no sentence
    for is_heading, block in blocks:
        if is_heading and len(blocks) > 1:
            section = block
            continue
        before = ""
        for sentence in filter(words_of, _sentences(block)):
            sentence = wording.with_its_subject(sentence, subject, pronouns)
            antecedent = before if _REFERS_BACK.match(sentence) else ""
            where = f"{name}, sentence {len(facts) + 1}"
            facts.append(Fact(sentence, subject, section, antecedent, where))
            before = sentence
    return facts


def _paragraphs(text: str) -> Iterator[tuple[bool, str]]:
    """Yield (is a heading, text) for each paragraph of plain text.

    The first line is the title if it is short, unpunctuated, and no sentence runs on from it.
    """
    first, _, rest = text.strip().partition("\n")
    is_a_title = _is_a_heading(first.strip()) and not rest[:1].islower() and len(first) < 60
    if is_a_title and rest:
        yield True, first.strip("# \t")
    blocks = re.split(r"\n\s*\n|\n(?=\s*[-*\u2022] )", rest if is_a_title and rest else text)
    lead = ""
    for block, following in pairwise([*(" ".join(b.split()) for b in blocks if b.strip()), ""]):
        if _BULLET.match(block):
            yield False, lead + _BULLET.sub("", block)
        elif block.endswith(":") and _BULLET.match(following):
            lead = f"{block} "
        else:
            lead = ""
            yield False, block


def _is_a_heading(words: str) -> bool:
    return 0 < len(words.split()) <= _LONGEST_TITLE and words[-1] not in ".,;:" and words[0] != "-"


def _blocks(text: str) -> Iterator[tuple[bool, str]]:
    """Yield (is a heading, text) for each Markdown block. Table rows get their column names."""
    text = re.sub(r"\A---\n(\w+:.*\n)(.*\n)*?---\n", "", text)  # front matter
    parser = MarkdownIt("commonmark", {"html": False}).enable("table").disable("code")
    tokens = parser.parse(re.sub(r"(?s)<!--.*?-->", "", text))
    columns: list[str] = []
    cells: list[str] = []
    year = lead = ""
    for place, (before, token) in enumerate(zip([*tokens[:1], *tokens], tokens, strict=False)):
        if token.type == "list_item_open" and len(token.info) > 2:
            year = f"{token.info}: "  # to Markdown, "1871. Born" is the 1871st item
        elif token.type.endswith("list_close") and not token.level:
            lead = ""
        elif token.type == "table_open":
            columns = []
        elif token.type == "tr_close" and cells:
            pairs = zip(columns, cells, strict=False)
            yield False, "; ".join(f"{a}: {b}".removeprefix(": ") for a, b in pairs if b) + "."
            cells = []
        elif token.type == "fence" and token.content.strip():
            yield False, token.content.strip()
        elif token.type == "inline" and before.type in ("th_open", "td_open"):
            (columns if before.type == "th_open" else cells).append(_plain(token))
        elif token.type == "inline" and (words := _plain(token)):
            leads_a_list = any(t.type.endswith("list_open") for t in tokens[place + 2 : place + 3])
            if leads_a_list and words.endswith(":") and token.level == 1:
                lead = f"{words} "  # an item says nothing, or the opposite, without it
            else:
                yield before.type == "heading_open" and _is_a_heading(words), lead + year + words
            year = ""


def _plain(inline: Token) -> str:
    parts = (" " if t.type.endswith("break") else t.content for t in inline.children or ())
    return " ".join("".join(parts).split())


def _sentences(block: str) -> Iterator[str]:
    sentences = [""]
    for piece in [block] if "\n" in block else segment("en", block):  # code stays whole
        is_an_ordinal = re.search(r" \d\d?\.\s*$", sentences[-1])  # as in "am 3. Mai"
        sentences.append(sentences.pop() + piece if is_an_ordinal else piece)
    for sentence in sentences[1:]:
        while len(sentence := sentence.strip()) > _LONGEST_FACT:
            cuts = (sentence.rfind(mark, 100, _LONGEST_FACT) for mark in ("\n", "; ", ", ", " "))
            end = next((cut + 1 for cut in cuts if cut > 0), _LONGEST_FACT)
            yield sentence[:end].strip()
            sentence = sentence[end:]
        yield sentence


def _as_it_is_used(title: str, text: str) -> str:
    """The title without a qualifier, as in "Mercury (planet)", that the text mostly leaves out."""
    short = re.split(r" \(|, ", title)[0]
    return short if text.count(short) > 2 * text.count(title) else title


def _most_frequent_name(text: str) -> str:
    """The most frequent name in `text`, where a surname counts towards the full name."""
    names = [name for name in NAME.findall(text) if is_content(name.split()[0].lower())]
    counts = Counter(name.split()[-1] for name in names)
    return max(names, key=lambda n: (counts[n.split()[-1]], len(n.split()) > 1), default="")
