"use strict";
// The data's text reaches the page only through textContent, so it stays text.
const { sequences, pack } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const TOKENS_AT_ONCE = 6000;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Control characters become their pictures. A character that spans tokens stands at the last.
function visible(piece) {
  const picture = (c) => ({ "\n": "↵\n", "\t": "⇥\t" })[c] ?? String.fromCharCode(0x2400 + c.charCodeAt(0));
  return piece.replace(/[\x00-\x1f]/g, picture) || "·";
}

// Examples

const shownSequence = new WeakMap();
let matching = [], drawn = 0, pattern = null;

function draw(sequence) {
  const { ids, trained, pieces } = sequence;
  const learned = trained.reduce((sum, flag) => sum + flag, 0);
  const title = `${sequence.file}, row ${sequence.row}${sequence.role === "target" ? "" : `, ${sequence.role}`} · example ${number(sequence.example)} · ` +
    `${number(ids.length)} tokens, ${number(learned)} trained`;
  const hits = pattern ? [...sequence.text.matchAll(pattern)] : [];
  const box = element("div", "tokens");
  let at = 0, hit = 0;
  pieces.forEach((piece, position) => {
    if (ids[position] < 0 && !piece) return; // an image is shown by its first token
    const token = element("span", trained[position] ? "token trained" : "token", visible(piece));
    while (hit < hits.length && hits[hit].index + hits[hit][0].length <= at) hit++;
    at += piece.length;
    if (hit < hits.length && hits[hit].index < at) token.classList.add("match");
    token.dataset.position = position;
    box.append(token);
  });
  shownSequence.set(box, sequence);
  const article = element("article", "");
  const images = sequence.images.map((src) => Object.assign(element("img", "thumbnail"), { src, alt: "The row's image" }));
  article.append(element("h3", "", title), ...images, box);
  return article;
}

function drawMore() {
  for (let tokens = 0; drawn < matching.length && tokens < TOKENS_AT_ONCE; drawn++) {
    byId("examples").append(draw(matching[drawn]));
    tokens += matching[drawn].ids.length;
  }
  byId("more").hidden = drawn === matching.length;
}

function search() {
  const query = byId("search").value;
  pattern = query ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi") : null;
  matching = sequences.filter((sequence) => !pattern || sequence.text.search(pattern) >= 0);
  byId("found").textContent = `${number(matching.length)} of ${number(sequences.length)} sequences.`;
  byId("examples").replaceChildren();
  drawn = 0;
  drawMore();
}

function describeToken(token) {
  const { ids, trained, pieces } = shownSequence.get(token.parentNode);
  const position = Number(token.dataset.position);
  if (ids[position] < 0) return `An image, which is not trained\nposition ${position}`;
  const label = trained[position] ? ids[position] : "-100 (not trained)";
  return `${JSON.stringify(pieces[position])}\nid       ${ids[position]}\nlabel    ${label}\nposition ${position}`;
}

// The mask: a row for each token that attends, and a column for each that is attended to

const size = pack.pieces.length;

function drawMask() {
  const canvas = byId("mask"), pen = canvas.getContext("2d");
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
  canvas.width = canvas.height = 760;
  pen.scale(canvas.width / size, canvas.height / size);
  for (const { start, own, inherited } of pack.segments) {
    pen.fillStyle = colour("--shared");
    for (const [first, length] of inherited) pen.fillRect(first, start, length, own);
    pen.fillStyle = colour("--own");
    pen.beginPath();
    for (let row = 0; row < own; row++) pen.rect(start, start + row, row + 1, 1);
    pen.fill();
  }
  byId("pack").textContent = `Sequences: ${pack.segments.length}. ` +
    `Of their ${number(pack.counted)} tokens, ${number(size)} are computed.`;
}

function describeCell(event) {
  const box = event.target.getBoundingClientRect();
  const place = (share) => Math.min(size - 1, Math.max(0, Math.floor(share * size)));
  const row = place((event.clientY - box.top) / box.height);
  const column = place((event.clientX - box.left) / box.width);
  const { start, inherited } = pack.segments.find((s) => row < s.start + s.own);
  const spans = [...inherited, [start, row - start + 1]];
  const sees = spans.some(([first, length]) => first <= column && column < first + length);
  const name = (index) => `${index} ${JSON.stringify(pack.pieces[index])}`;
  return `${name(row)}\n${sees ? "attends to" : "does not see"}\n${name(column)}`;
}

function showTip(event) {
  const { target } = event, tip = byId("tip");
  let text = target.closest?.("[data-tip]")?.dataset.tip;
  if (target.dataset?.position) text = describeToken(target);
  if (target.id === "mask") text = describeCell(event);
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 18, innerHeight - tip.offsetHeight - 4)}px`;
}

for (const sequence of sequences) sequence.text = sequence.pieces.join("");
byId("search").addEventListener("input", search);
byId("more").addEventListener("click", drawMore);
document.addEventListener("pointermove", showTip);
search();
drawMask();
