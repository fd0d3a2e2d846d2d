// The API client. Every error that it throws has a message for the user.
const UNREACHABLE = "The server cannot be reached. Check that `forerun serve` is running, and try again.";

async function call(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw keyError(key);
  const headers = {"Content-Type": "application/json", ...(key && {Authorization: `Bearer ${key}`})};
  const response = await fetch(path, {...options, headers}).catch(rethrowAs(UNREACHABLE, "unreachable"));
  if (response.ok) return response;
  if (response.status === 401) throw keyError(key);
  const refusal = await response.json().catch(() => null);
  const error = apiError(refusal?.error ?? {message: `${UNREACHABLE} (HTTP ${response.status})`, code: "unreachable"});
  throw Object.assign(error, {share: Number(response.headers.get("X-Forerun-Progress"))});
}

function apiError({message, code}) {
  return Object.assign(new Error(message), {code});
}

function keyError(key) {
  $("key").hidden = false;
  const message = key ? "That API key is wrong. Enter it again below." : "This server needs its API key. Enter it below.";
  return apiError({message, code: "invalid_api_key"});
}

// Returns a `catch` handler that rethrows any failure but an abort with this message.
function rethrowAs(message, code) {
  return (error) => {
    throw error.name === "AbortError" ? error : apiError({message, code});
  };
}

async function* events(response) {
  const cut = "The server stopped in the middle of the answer. Check that `forerun serve` is running.";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {value, done} = await reader.read().catch(rethrowAs(cut));
    if (done) throw new Error(cut);
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(":")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw apiError(event.error);
      yield event;
    }
  }
}

// `thought` (the reasoning) and `said` (the content) are lists of [text, origin].
// `guessed` counts accepted draft tokens, and `seconds` runs from the first token.
function newAnswer(speculating) {
  return {speculating, thought: [], said: [], tokens: 0, guessed: 0, seconds: 0, end: null};
}

const textOf = (pieces) => pieces.map(([text]) => text).join("");
const speedOf = (answer) => (answer.seconds ? (answer.tokens - 1) / answer.seconds : 0);

// Streams a chat completion into `answer`. Drafters learn only from requests with the same `salt`.
async function generate(answer, model, messages, salt, signal, onChange) {
  const body = JSON.stringify({
    model, messages, stream: true, stream_options: {include_usage: true}, temperature: 0, cache_salt: salt,
    return_progress: true,
    speculation: {draft_tokens: answer.speculating ? "auto" : 0, origins: true},
  });
  let started, end;
  for await (const event of events(await call("v1/chat/completions", {method: "POST", body, signal}))) {
    if (event.usage) {
      const {completion_tokens: tokens, total_tokens: length} = event.usage;
      Object.assign(answer, {end, tokens, length, shared: event.shared_passes > 0});
      continue;
    }
    if (event.prompt_progress) {
      answer.reading = event.prompt_progress;
      onChange();
      continue;
    }
    const {delta, origin, finish_reason} = event.choices[0];
    end = finish_reason;
    if (delta.role || finish_reason) continue;
    if (delta.reasoning_content) answer.thought.push([delta.reasoning_content, origin]);
    if (delta.content) answer.said.push([delta.content, origin]);
    answer.tokens++;
    answer.guessed += origin !== "target";
    started ??= performance.now();
    answer.seconds = (performance.now() - started) / 1000;
    onChange();
  }
}
