const $ = (selector, within = document) => within.querySelector(selector);
const made = (template) => $(template).content.firstElementChild.cloneNode(true);
const said = (role, content, reasoning) => ({ role, content, reasoning_content: reasoning || undefined });
const selects = [$("#model0"), $("#model1")];
let turns = []; // of every chat, so that starting a new chat loses no mark
let chat = null; // the id of the chat on the screen
let writing = null; // the AbortController of the replies that are being written
let database = null;
let hasFailedToSave = false;

// A turn is plain data: { id, chat, prompt, answers, picked }, where `picked` is a side or null.
// An answer is { model, reasoning, original, text, finish }. `finish` is null if it was stopped or failed.
const newId = () => `${Date.now()}-${Math.random()}`;
const isEdited = (answer) => answer.text !== answer.original;
// A reply that was cut would teach a model to stop in mid-sentence.
const isWhole = (answer) => (isEdited(answer) || answer.finish === "stop") && answer.text.trim() !== "";
const best = (turn) => turn.answers[turn.picked] ?? turn.answers.find(isEdited);
const asTurn = (answer) => said("assistant", answer.text, answer.reasoning);
const onScreen = () => turns.filter((turn) => turn.chat === chat);

const resultOf = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject }));

// IndexedDB has room for images. Each turn is a record, so that two tabs keep each other's marks.
function store(change) {
  const warn = () => {
    hasFailedToSave = true;
    $("#problem").textContent = "This browser cannot keep your marks. Download them before you leave.";
  };
  if (!database) return warn();
  const transaction = Object.assign(database.transaction("turns", "readwrite"), { onabort: warn });
  change(transaction.objectStore("turns"));
  transaction.commit();
}

async function restore() {
  try {
    chat = sessionStorage.chat ??= newId();
    const opening = indexedDB.open("tunesmith");
    opening.onupgradeneeded = () => opening.result.createObjectStore("turns", { keyPath: "id" });
    database = await resultOf(opening);
    turns = await resultOf(database.transaction("turns").objectStore("turns").getAll());
  } catch {
    database = null; // `store` warns of this at the first message
  }
  for (const turn of onScreen()) show(turn).draw(false);
  countRows();
}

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

// Streams a reply into `answer`. Returns whether it failed; being stopped is no failure.
async function write(answer, messages, draw) {
  try {
    const body = JSON.stringify({ model: answer.model, messages, stream: true });
    for await (const chunk of chunks(await call("chat/completions", { method: "POST", body, signal: writing.signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { delta, finish_reason } = chunk.choices[0];
      const isAtTheEnd = innerHeight + scrollY > document.body.scrollHeight - 40;
      answer.reasoning += delta.reasoning ?? "";
      answer.text = answer.original += delta.content ?? "";
      answer.finish = finish_reason ?? null;
      draw();
      if (isAtTheEnd) scrollTo(0, document.body.scrollHeight);
    }
    if (!answer.finish) throw new Error("The reply broke off.");
  } catch (error) {
    if (error.name === "AbortError") return false;
    $("#problem").textContent = `${answer.model}: ${error.message}`;
    return true;
  }
  return false;
}

// Adds a turn to the page. Returns `draw`, which redraws the turn, and `save`, which stores it too.
function show(turn) {
  const section = made("#turn");
  const { content } = turn.prompt.at(-1);
  const thumbnail = ({ url }) => Object.assign(new Image(), { src: url, className: "thumbnail", alt: "Your image" });
  const parts = typeof content === "string" ? [content] : content.map((part) => part.text ?? thumbnail(part.image_url));
  $(".question", section).append(...parts);

  function draw(isBusy) {
    section.ariaBusy = isBusy;
    turn.answers.forEach((answer, side) => {
      const card = cards[side];
      card.classList.toggle("edited", isEdited(answer));
      $(".reasoning", card).hidden = !answer.reasoning;
      $(".reasoning p", card).textContent = answer.reasoning ?? "";
      $(".reply", card).textContent = answer.text;
      $(".reply", card).classList.toggle("cut", !isBusy && !isWhole(answer));
      $(".better", card).disabled = isBusy || !isWhole(answer);
      $(".better", card).ariaPressed = answer === best(turn);
      $(".correct", card).disabled = isBusy;
    });
  }
  function save() {
    draw(false);
    store((records) => records.put(turn));
    countRows();
  }
  const cards = turn.answers.map((_, side) => cardFor(turn, side, save));
  $(".pair", section).append(...cards);
  $("#turns").append(section);
  return { draw, save };
}

function cardFor(turn, side, save) {
  const [card, answer] = [made("#answer"), turn.answers[side]];
  const [shown, editor, button] = [".reply", "textarea", ".correct"].map((part) => $(part, card));
  function setEditing(isEditing) {
    [editor.hidden, shown.hidden] = [!isEditing, isEditing];
    button.textContent = isEditing ? "Save" : "Edit";
  }
  $("h3", card).textContent = card.ariaLabel = answer.model;
  button.onclick = () => {
    setEditing(editor.hidden);
    editor.value = answer.text;
    editor.focus();
  };
  // A correction counts as it is typed, so what is exported is always what is on the screen.
  editor.oninput = () => {
    answer.text = editor.value.trim() ? editor.value : answer.original;
    if (isEdited(answer)) turn.picked = side;
    else if (turn.picked === side) turn.picked = null;
    save();
  };
  $(".better", card).onclick = () => {
    const isUndone = turn.picked === side && editor.hidden && !isEdited(answer);
    turn.picked = isUndone ? null : side;
    setEditing(false);
    save();
  };
  return card;
}

const marked = () => turns.filter(best);
const ROWS = {
  // A correction is preferred to the reply that it corrects, and a better reply to the other one.
  pairs: () =>
    marked().flatMap((turn) =>
      turn.answers.flatMap((worse) => {
        const winners = new Set([worse].filter(isEdited));
        if (!isEdited(best(turn)) && worse !== best(turn)) winners.add(best(turn));
        // Half a reply that the person or an error cut short is no fault of the model's.
        if (!worse.finish || !worse.original.trim()) return [];
        const better = [...winners].filter((one) => one.text !== worse.original);
        const rejected = [said("assistant", worse.original, worse.reasoning)];
        return better.map((one) => ({ prompt: turn.prompt, chosen: [asTurn(one)], rejected }));
      }),
    ),
  chats: () =>
    marked().map((turn) => {
      const context = turn.prompt.map((one) => (one.role === "assistant" ? { ...one, weight: 0 } : one));
      return { messages: [...context, asTurn(best(turn))] };
    }),
};

function countRows() {
  for (const [kind, rows] of Object.entries(ROWS)) {
    const count = rows().length;
    $(`#${kind}`).textContent = `Download ${kind} (${count})`;
    $(`#${kind}`).disabled = !count;
  }
  $("#forget").disabled = Boolean(writing) || !turns.length;
}

for (const [kind, rows] of Object.entries(ROWS)) {
  $(`#${kind}`).onclick = () => {
    const file = new Blob(rows().map((row) => `${JSON.stringify(row)}\n`));
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: `${kind}.jsonl` }).click();
  };
}

function setWriting(controller) {
  writing = controller;
  $("#send").disabled = $("#again").disabled = Boolean(writing);
  $("#stop").disabled = !writing;
  countRows();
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
  const history = onScreen().flatMap((turn) => {
    const answer = best(turn) ?? turn.answers[1];
    return answer.text.trim() ? [turn.prompt.at(-1), asTurn(answer)] : [];
  });
  const prompt = [...history, said("user", urls.length ? parts : question)];
  const answers = selects.map((select) => ({ model: select.value, reasoning: "", original: "", text: "", finish: null }));
  const turn = { id: newId(), chat, prompt, answers, picked: null };
  turns.push(turn);
  const { draw, save } = show(turn);
  draw(true);
  scrollTo(0, document.body.scrollHeight);
  $("#message").value = $("#images").value = $("#problem").textContent = "";
  const failures = await Promise.all(answers.map((answer) => write(answer, prompt, () => draw(true))));
  if (failures.includes(true)) giveBack(question, files);
  setWriting(null);
  save();
};

// Puts a message that has failed back in the box, before anything that was typed since.
function giveBack(question, files) {
  $("#message").value = [question, $("#message").value].filter(Boolean).join("\n");
  const chosen = new DataTransfer();
  for (const file of [...files, ...$("#images").files]) chosen.items.add(file);
  $("#images").files = chosen.files;
}

function startChat(forgotten) {
  turns = turns.filter((turn) => !forgotten.includes(turn));
  store((records) => forgotten.forEach((turn) => records.delete(turn.id)));
  chat = newId();
  if (database) sessionStorage.chat = chat;
  $("#turns").replaceChildren();
  $("#message").focus();
  countRows();
}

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
$("#again").onclick = () => startChat(onScreen().filter((turn) => !best(turn)));
$("#forget").onclick = () => {
  if (confirm("Forget every chat and mark that this browser has kept?")) startChat(turns);
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
onbeforeunload = (event) => {
  if (hasFailedToSave && marked().length) event.preventDefault();
};
restore().then(connect);
