// The chat, its controls, and its copy in sessionStorage.
const STORAGE_KEY = "forerun-chat-1";
const FIELDS = {prompt: "value", key: "value", speculation: "checked", comparing: "checked"};
// Error codes that are cleared once the server answers again.
const TRANSIENT_ERRORS = ["unreachable", "loading", "invalid_api_key"];
const randomSalt = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const newChat = () => ({salt: randomSalt(), turns: []});

let state = {chat: newChat(), cleared: [], models: [], fields: {}};
let card = null;  // the model's entry in /v1/models, or null while the server is unavailable
let job = null;  // the request under way: {view, answer, controller}
const answering = () => job && job.answer === job.view.turn.answer;

function save() {
  for (const [id, property] of Object.entries(FIELDS)) state.fields[id] = $(id)[property];
  // If the storage is full, retry without the cleared chat that Undo would restore.
  for (const cleared of [state.cleared, []]) {
    try {
      return sessionStorage.setItem(STORAGE_KEY, JSON.stringify({...state, cleared}));
    } catch {}
  }
  showError("The browser cannot store this chat, so a reload would lose it.");
}

function load() {
  try {
    state = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? state;
  } catch {}
  for (const [id, value] of Object.entries(state.fields)) $(id)[FIELDS[id]] = value;
  $("key").hidden = !$("key").value;
  dropIfUnanswered(state.chat);
}

function showError(message, code) {
  // Screen readers announce an alert whenever its text is set.
  if ($("problem").textContent !== message) $("problem").textContent = message;
  Object.assign($("problem"), {hidden: !message, code});
}

// Moves a question that got no answer back to the input box. Returns whether it did.
function dropIfUnanswered(chat) {
  const {question, answer} = chat.turns.at(-1) ?? {};
  if (!answer || answer.end || answer.said.length || answer.thought.length) return false;
  chat.turns.pop();
  $("prompt").value = [question, $("prompt").value].filter(Boolean).join("\n");
  return true;
}

function showChat() {
  $("chat").replaceChildren($("hint"));
  for (const turn of state.chat.turns) new TurnView(turn, state.models, compare);
  showControls();
  $("chat").scrollTop = $("chat").scrollHeight;
}

function showControls() {
  $("hint").hidden = state.chat.turns.length > 0;
  $("undo").hidden = !state.cleared.length;
  $("undo").textContent = state.chat.turns.length ? "Previous chat" : "Undo";
  $("stop").hidden = !job;
}

function messagesFor(turn) {
  const earlier = state.chat.turns.slice(0, state.chat.turns.indexOf(turn));
  const messages = earlier.flatMap(({question, answer}) => [
    {role: "user", content: question},
    {role: "assistant", content: textOf(answer.said), reasoning_content: textOf(answer.thought) || null},
  ]);
  return [...messages, {role: "user", content: turn.question}];
}

function errorMessage(error) {
  if (error.code !== "context_length_exceeded") return error.message;
  const limit = `the model's context${card ? ` of ${card.max_model_len} tokens` : ""}`;
  return state.chat.turns.length > 1
    ? `This chat no longer fits ${limit}. Press New chat; your message is kept.`
    : `This message does not fit ${limit}. Shorten it.`;
}

// Generates `answer` and draws it in `view`. Returns whether it finished.
async function run(view, answer, salt) {
  job?.controller.abort();
  const ownJob = job = {view, answer, controller: new AbortController()};
  view.running = answer;
  view.draw();
  showControls();
  try {
    await generate(answer, view.turn.model, messagesFor(view.turn), salt, ownJob.controller.signal, () => view.drawSoon());
  } catch (error) {
    answer.failed = error.name !== "AbortError";
    if (answer.failed) showError(errorMessage(error), error.code);
  }
  if (answer.seconds && answer === view.turn.answer) $("speed").textContent = rate(answer);
  if (view.running === answer) view.running = null;
  if (job === ownJob) job = null;
  view.draw();
  showControls();
  return Boolean(answer.end);
}

async function compare(view) {
  if (answering()) return;
  const other = view.turn.other = newAnswer(!view.turn.answer.speculating);
  // Under the chat's own salt, the drafters would copy the answer that they have just seen.
  await run(view, other, other.speculating ? randomSalt() : state.chat.salt);
  save();
}

async function send() {
  const question = $("prompt").value.trim(), {chat} = state;
  if (!question || answering()) return;
  const hasDrafter = card?.has_drafter !== false;
  const turn = {question, model: card?.id, answer: newAnswer(hasDrafter && $("speculation").checked)};
  turn.repeats = chat.turns.some((earlier) => earlier.question === question);
  $("prompt").value = "";
  showError("");
  chat.turns.push(turn);
  save();
  const view = new TurnView(turn, state.models, compare);
  view.note.scrollIntoView();
  const ended = await run(view, turn.answer, chat.salt);
  if (turn.answer.end === "length") {
    const isFull = turn.answer.length >= card?.max_model_len;
    turn.remark = isFull ? "The context is full. Press New chat to go on." : "Cut off at the server's --max-tokens.";
    view.draw();
  }
  if (dropIfUnanswered(chat)) view.root.remove();
  showControls();
  save();
  if (ended && hasDrafter && $("comparing").checked && chat === state.chat) await compare(view);
}

// Updates the loading bar, and returns the time left in words.
// A drop in `share` means that the next step, such as loading a drafter, has begun.
function showLoading(share) {
  share ? $("loading").value = share : $("loading").removeAttribute("value");
  const now = performance.now() / 1000;
  if (!(share >= showLoading.latest) || !showLoading.first.share) showLoading.first = {share, now};
  showLoading.latest = share;
  return timeLeft(1 - share, share - showLoading.first.share, now - showLoading.first.now);
}

// Offers the models that can chat, if there are several, and keeps the one that was chosen.
function showChoice(cards) {
  card = cards.find(({id}) => id === state.chosen) ?? cards[0] ?? null;
  const ids = cards.map(({id}) => id), shown = [...$("choice").options].map(({value}) => value);
  if (String(ids) !== String(shown)) $("choice").replaceChildren(...ids.map((id) => new Option(id, id)));
  if (card && $("choice").value !== card.id) $("choice").value = card.id;
  $("choice").hidden = cards.length < 2;
  $("model").hidden = !$("choice").hidden;
}

// Polls /v1/models, since the server may restart with another model or other drafters.
async function pollModel() {
  try {
    const {data} = await (await call("v1/models")).json();
    showChoice(data.filter(({embeds}) => !embeds));
    if (TRANSIENT_ERRORS.includes($("problem").code)) showError("");
  } catch (error) {
    card = null;
    showError(error.message + (error.code === "loading" ? showLoading(error.share) : ""), error.code);
  }
  $("loading").hidden = $("problem").code !== "loading";
  $("model").title = $("model").textContent = card?.id ?? "";
  document.body.classList.toggle("undrafted", card?.has_drafter === false);
  clearTimeout(pollModel.timer);
  if ($("problem").code !== "invalid_api_key") pollModel.timer = setTimeout(pollModel, 2000);
}

function switchTo(chat) {
  job?.controller.abort();
  state.chat = chat;
  showError("");
  $("speed").textContent = "";
  showChat();
  save();
  $("prompt").focus();
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  $("prompt").focus();
  send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("stop").onclick = () => {
  job?.controller.abort();
  $("prompt").focus();
};
$("clear").onclick = () => {
  if (state.chat.turns.length) state.cleared = [state.chat];
  switchTo(newChat());
};
$("undo").onclick = () => {
  const [earlier] = state.cleared;
  state.cleared = state.chat.turns.length ? [state.chat] : [];
  switchTo(earlier);
};
$("chat").addEventListener("click", ({target}) => {
  if (target.matches("button.copy")) copy(target, target.parentNode.querySelector("code").textContent);
});
$("key").onchange = pollModel;
$("choice").onchange = () => {
  state.chosen = $("choice").value;
  card = {...card, id: state.chosen};
  save();
  pollModel();
};
addEventListener("pagehide", save);
load();
showChat();
pollModel();
