const $ = (selector, within = document) => within.querySelector(selector);
const made = (template) => $(template).content.firstElementChild.cloneNode(true);
const said = (role, content) => ({ role, content });
const selects = [$("#model0"), $("#model1")];
const turns = []; // of every chat, so that a new one loses no mark
const unsaved = new Set();
let chat = [];
let writing = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("#key").value}` };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.status === 401) $("#unlock").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function connect() {
  try {
    const models = (await (await call("models")).json()).data;
    const second = models[0].id;
    const first = models[0].parent ?? (models[1] ?? models[0]).id;
    selects.forEach((select, side) => {
      select.replaceChildren(...models.map((model) => new Option(model.id, model.id)));
      select.value = [first, second][side];
      select.onchange = () => {
        const link = $("a", select.parentElement);
        const { report } = models[select.selectedIndex];
        link.hidden = !report;
        link.href = report ?? "";
      };
      select.onchange();
    });
    $("#unlock").hidden = true;
    $("#images").hidden = !models.some((model) => model.vision);
    $("#problem").textContent = "";
    $("#message").focus();
  } catch (error) {
    $("#problem").textContent = error.message;
    $("#key").focus();
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
  }
}

async function write(answer, model, messages) {
  const shown = $(".reply", answer.card);
  try {
    const body = JSON.stringify({ model, messages, stream: true });
    for await (const chunk of chunks(await call("chat/completions", { method: "POST", body, signal: writing.signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { delta, finish_reason } = chunk.choices[0];
      const isAtTheEnd = innerHeight + scrollY > document.body.scrollHeight - 40;
      shown.textContent = answer.text = answer.original += delta.content ?? "";
      answer.isWhole = finish_reason === "stop";
      if (isAtTheEnd) scrollTo(0, document.body.scrollHeight);
    }
  } catch (error) {
    if (error.name !== "AbortError") $("#problem").textContent = `${model}: ${error.message}`;
  }
  $(".correct", answer.card).disabled = false;
}

function addAnswer(turn, model) {
  const card = made("#answer");
  const answer = { card, original: "", text: "", isWhole: false };
  const [shown, editor, button] = [".reply", "textarea", ".correct"].map((part) => $(part, card));
  $("h3", card).textContent = card.ariaLabel = model;
  $(".better", card).onclick = () => mark(turn, turn.best === answer ? null : answer);
  button.onclick = () => {
    const isSaving = !editor.hidden;
    [editor.hidden, shown.hidden] = [isSaving, !isSaving];
    button.textContent = isSaving ? "Edit" : "Save";
    if (!isSaving) {
      editor.value = answer.text;
      editor.focus();
    } else if (editor.value.trim() && editor.value !== answer.text) {
      shown.textContent = answer.text = editor.value;
      answer.isWhole = true;
      card.classList.toggle("edited", answer.text !== answer.original);
      mark(turn, answer);
    }
  };
  $(".pair", turn.section).append(card);
  return answer;
}

function mark(turn, best) {
  turn.best = best;
  for (const answer of turn.answers) {
    // A reply that was cut would teach a model to stop in mid-sentence.
    $(".better", answer.card).disabled = !(answer.isWhole && answer.text.trim());
    $(".better", answer.card).ariaPressed = answer === best;
    $(".reply", answer.card).classList.toggle("cut", !answer.isWhole);
  }
  for (const [kind, rows] of Object.entries(ROWS)) {
    const count = rows().length;
    $(`#${kind}`).textContent = `Download ${kind} (${count})`;
    $(`#${kind}`).disabled = !count;
  }
  if (best) unsaved.add(turn);
  else unsaved.delete(turn);
}

const marked = () => turns.filter((turn) => turn.best);
const ROWS = {
  // A correction is preferred to the reply that it corrects, and a better reply to the other one.
  pairs: () =>
    marked().flatMap(({ prompt, best, answers }) => {
      const worse = best.text === best.original ? answers.find((other) => other !== best).original : best.original;
      const pair = { prompt, chosen: [said("assistant", best.text)], rejected: [said("assistant", worse)] };
      return worse.trim() && worse !== best.text ? [pair] : [];
    }),
  chats: () =>
    marked().map(({ prompt, best }) => {
      const context = prompt.map((one) => (one.role === "assistant" ? { ...one, weight: 0 } : one));
      return { messages: [...context, said("assistant", best.text)] };
    }),
};

for (const [kind, rows] of Object.entries(ROWS)) {
  $(`#${kind}`).onclick = () => {
    const file = new Blob(rows().map((row) => `${JSON.stringify(row)}\n`));
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: `${kind}.jsonl` }).click();
    unsaved.clear();
  };
}

function setWriting(controller) {
  writing = controller;
  $("#send").disabled = $("#again").disabled = Boolean(writing);
  $("#stop").disabled = !writing;
}

const asDataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });

$("#ask").onsubmit = async (event) => {
  event.preventDefault();
  const question = $("#message").value;
  const files = [...$("#images").files];
  if (writing || !(question.trim() || files.length)) return;
  setWriting(new AbortController());
  const urls = await Promise.all(files.map((file) => asDataUrl(file).catch(() => "")));
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: question }];
  const history = chat.flatMap((turn) => {
    const { text } = turn.best ?? turn.answers[1];
    return text.trim() ? [turn.prompt.at(-1), said("assistant", text)] : [];
  });
  const turn = { section: made("#turn"), prompt: [...history, said("user", urls.length ? parts : question)], best: null };
  turn.answers = selects.map((select) => addAnswer(turn, select.value));
  const images = urls.map((src) => Object.assign(new Image(), { src, className: "thumbnail", alt: "Your image" }));
  $(".question", turn.section).append(...images, question);
  $("#turns").append(turn.section);
  scrollTo(0, document.body.scrollHeight);
  $("#message").value = $("#images").value = $("#problem").textContent = "";
  turns.push(turn);
  chat.push(turn);
  turn.section.ariaBusy = true;
  await Promise.all(turn.answers.map((answer, side) => write(answer, selects[side].value, turn.prompt)));
  turn.section.ariaBusy = false;
  setWriting(null);
  mark(turn, turn.best);
};
$("#message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("#ask").requestSubmit();
  }
};
$("#stop").onclick = () => {
  writing.abort();
  $("#message").focus();
};
$("#again").onclick = () => {
  chat = [];
  $("#turns").replaceChildren();
  $("#message").focus();
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
onbeforeunload = (event) => {
  if (unsaved.size) event.preventDefault();
};
connect();
