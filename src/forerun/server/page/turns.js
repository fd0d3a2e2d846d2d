// Shows one turn: a question, its answer, and the comparison run with speculation switched.
const HUES = new Map([["lookup", 45], ["shared-lookup", 20], ["grammar", 300]]);
const MODEL_HUES = [155, 215, 260, 185, 335];
// Fewer tokens than this come from a pass or two, which is too short to time.
const MIN_TIMED_TOKENS = 8;
const SLOW_PREFILL_MS = 1000;  // a longer prefill gets a progress bar

// Returns an origin's colour, and adds it to the legend. `models` lists the origins without a fixed
// hue in the order first seen, and is stored with the chat.
function tint(origin, models) {
  if (!HUES.has(origin) && !models.includes(origin)) models.push(origin);
  const hue = HUES.get(origin) ?? MODEL_HUES[models.indexOf(origin) % MODEL_HUES.length];
  const colour = `hsl(${hue} var(--tint))`;
  if (![...$("legend").children].some((entry) => entry.textContent === origin)) {
    add($("legend"), "span", "", origin).style.background = colour;
    $("legend").hidden = false;
  }
  return colour;
}

// Returns a function that writes a range of the pieces' text, coloured by origin.
function painter(pieces, models) {
  const text = textOf(pieces), origins = pieces.flatMap(([piece, origin]) => Array(piece.length).fill(origin));
  return (parent, start = 0, limit = text.length) => {
    for (let end; start < limit; start = end) {
      const origin = origins[start];
      for (end = start + 1; end < limit && origins[end] === origin;) end++;
      const span = add(parent, "span", "", text.slice(start, end));
      span.title = span.dataset.origin = origin;
      if (origin !== "target") span.style.background = tint(origin, models);
    }
  };
}

class TurnView {
  constructor(turn, models, compare) {
    Object.assign(this, {turn, models, timer: null});
    this.root = add($("chat"), "section");
    add(this.root, "div", "user", turn.question);
    this.fold = add(this.root, "details");
    add(this.fold, "summary", "", "Reasoning");
    this.thought = add(this.fold, "div", "thought");
    this.said = add(this.root, "div", "assistant");
    const footer = add(this.root, "div", "quiet note");
    this.bar = add(footer, "progress");
    this.bar.ariaLabel = "Reading the prompt";
    this.note = add(footer, "span");
    this.copy = add(footer, "button", "", "Copy answer");
    this.copy.onclick = () => copy(this.copy, textOf(turn.answer.said));
    this.comparison = add(this.root, "div", "quiet comparison");
    this.comparison.addEventListener("click", ({target}) => target.matches("button") && compare(this));
    this.thinking = false;
    this.draw();
  }

  // Drawing takes a core from the engine, if that runs on the same machine.
  drawSoon() {
    this.timer ??= setTimeout(() => this.draw(), 120);
  }

  draw() {
    clearTimeout(this.timer);
    this.timer = null;
    const {answer} = this.turn, chat = $("chat");
    const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 80;
    const drawn = `${answer.thought.length} ${answer.said.length}`;
    if (drawn !== this.drawn) {
      this.drawn = drawn;
      update(this.thought, (to) => painter(answer.thought, this.models)(to));
      update(this.said, (to) => markdown(to, textOf(answer.said), painter(answer.said, this.models)));
    }
    // The reasoning is unfolded while the model thinks. After that, the user decides.
    const thinking = this.running === answer && !answer.said.length;
    if (thinking !== this.thinking) this.fold.open = this.thinking = thinking;
    this.fold.hidden = !answer.thought.length;
    this.note.textContent = this.noteText();
    this.bar.hidden = !this.isSlowPrefill();
    if (!this.bar.hidden) this.bar.value = answer.reading.processed / answer.reading.total;
    this.copy.hidden = !answer.said.length;
    update(this.comparison, (to) => this.drawComparison(to));
    if (this.running === answer && answer.seconds) $("speed").textContent = rate(answer);
    if (following) chat.scrollTop = chat.scrollHeight;
  }

  isSlowPrefill() {
    const {answer} = this.turn;
    return this.running === answer && !answer.tokens && answer.reading?.time_ms > SLOW_PREFILL_MS;
  }

  noteText() {
    const {answer, remark} = this.turn;
    if (this.isSlowPrefill()) {
      const {total, cache, processed, time_ms} = answer.reading;
      return `Reading ${total} tokens${timeLeft(total - processed, processed - cache, time_ms / 1000)}`;
    }
    if (!answer.tokens) return "Reading…";
    const share = `${Math.round(100 * answer.guessed / answer.tokens)}% guessed`;
    const cut = answer.end || this.running === answer ? "" : answer.failed ? "Cut off by the server." : "Stopped.";
    return `${answer.tokens} tokens, ${rate(answer)}, ${answer.speculating ? share : "speculation off"}. ${remark ?? cut} `;
  }

  drawComparison(parent) {
    const {answer, other} = this.turn;
    if (other && this.running === other) {
      const way = other.speculating ? "with" : "without";
      parent.append(`Again ${way} speculation: ${other.tokens} of ${answer.tokens} tokens, ${rate(other)}…`);
    } else if (other?.end) {
      const [on, off] = answer.speculating ? [answer, other] : [other, answer];
      const gain = Number((speedOf(on) / speedOf(off)).toFixed(2));
      if (answer.tokens < MIN_TIMED_TOKENS || !Number.isFinite(gain)) {
        parent.append("Too short to time. ");
      } else {
        add(parent, "strong", gain < 1 ? "slower" : "faster", `${gain.toFixed(2)}× the speed`);
        parent.append(`: ${rate(on)} with speculation, ${rate(off)} without. `);
      }
      const same = ["thought", "said"].every((part) => textOf(on[part]) === textOf(off[part]));
      add(parent, "span", same ? "" : "error", same ? "The text is identical." : "The texts differ.");
      parent.append(...this.caveats(on, off).map((text) => ` ${text}`));
    } else if (answer.end) {
      add(parent, "button", "drafting", `Compare ${answer.speculating ? "without" : "with"} speculation`).type = "button";
    }
  }

  // Returns the reasons why this speedup may not be typical.
  caveats(on, off) {
    const copied = on.said.filter(([, origin]) => origin === "shared-lookup").length;
    return [
      (this.turn.repeats || copied > on.tokens / 3)
        && "This repeats an earlier answer, which the drafters could copy; new text gains less.",
      (on.shared || off.shared) && "Other requests shared the server meanwhile, so the speeds do not compare.",
    ].filter(Boolean);
  }
}

const rate = (answer) => `${speedOf(answer).toFixed(1)} tokens/s`;
