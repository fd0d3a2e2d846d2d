// The Markdown that models write. Each character keeps its place in the source, by which it is coloured.
const DEEPEST = 8;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#+) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp([
  /\\(?<escaped>[!-\/:-@\[-`{-~])/,
  /(?<!`)(?<ticks>`+)(?!`)(?<code>[^]{0,2000}?[^`])\k<ticks>(?!`)/,
  /!?\[(?<label>[^\[\]]{1,500})\]\((?<href>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)\)/,
  /\*\*(?=\S)(?<strong>[^]{0,2000}?\S)\*\*(?!\*)/,
  /~~(?=\S)(?<del>[^]{0,2000}?\S)~~/,
  /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>[^]{0,2000}?[^\s*_])\k<mark>(?![\w*])/,
].map((pattern) => pattern.source).join("|"), "gd");

class Excerpt {
  constructor(text, places = Array.from({length: text.length}, (_, place) => place)) {
    Object.assign(this, {text, places});
  }

  slice(start, end) {
    return new Excerpt(this.text.slice(start, end), this.places.slice(start, end));
  }

  split(separator) {
    let start = 0;
    return this.text.split(separator).map((part) => this.slice(start, (start += part.length + 1) - 1));
  }

  get indent() {
    return this.text.search(/[^ ]|$/);
  }

  static joined(lines) {
    const places = lines.flatMap((line) => [...line.places, -1]).slice(0, -1);
    return new Excerpt(lines.map((line) => line.text).join("\n"), places);
  }
}

// `paint(parent, excerpt)` writes the text itself.
function markdown(parent, source, paint) {
  blocks(parent, new Excerpt(source).split("\n"), 0);

  function blocks(parent, lines, depth) {
    let at = 0;
    const text = (ahead = 0) => lines[at + ahead]?.text ?? "";
    const takeWhile = (fits) => {
      const start = at;
      while (at < lines.length && fits(lines[at])) at++;
      return lines.slice(start, at);
    };
    const opensTable = () => text().includes("|") && TABLE_RULE.test(text(1));
    const opensBlock = () => opensTable() || [FENCE, HEADING, RULE, QUOTE, ITEM].some((one) => one.test(text()));

    while (at < lines.length) {
      let found;
      if (!text().trim()) {
        at++;
      } else if ((found = FENCE.exec(text()))) {
        const [, indent, fence, language] = found, closer = new RegExp(`^ *${fence}+\\s*$`);
        at++;
        const body = takeWhile((line) => !closer.test(line.text));
        code(parent, language, body.map((line) => line.slice(Math.min(line.indent, indent.length))));
        at++;
      } else if ((found = HEADING.exec(text()))) {
        inline(add(parent, `h${Math.min(found[1].length + 1, 6)}`), lines[at++].slice(found[0].length), 0);
      } else if (RULE.test(text())) {
        add(parent, "hr");
        at++;
      } else if (depth < DEEPEST && QUOTE.test(text())) {
        const quoted = takeWhile((line) => QUOTE.test(line.text));
        blocks(add(parent, "blockquote"), quoted.map((line) => line.slice(QUOTE.exec(line.text)[0].length)), depth + 1);
      } else if (depth < DEEPEST && (found = ITEM.exec(text()))) {
        const [marker, indent, number] = found, tag = number ? "OL" : "UL";
        const list = parent.lastChild?.tagName === tag ? parent.lastChild : add(parent, tag);
        const item = add(list, "li"), first = lines[at++].slice(marker.length);
        if (number) item.value = Number(number);
        const rest = takeWhile((line) => !line.text.trim() || line.indent > indent.length);
        blocks(item, [first, ...rest.map((line) => line.slice(Math.min(line.indent, marker.length)))], depth + 1);
      } else if (opensTable()) {
        const head = lines[at];
        at += 2;
        table(parent, [head, ...takeWhile((line) => line.text.includes("|"))]);
      } else {
        const first = lines[at++];
        inline(add(parent, "p"), Excerpt.joined([first, ...takeWhile(() => text().trim() && !opensBlock())]), 0);
      }
    }
  }

  function code(parent, language, lines) {
    const box = add(parent, "div", "code");
    add(box, "span", "quiet", language);
    add(box, "button", "copy", "Copy").type = "button";
    paint(add(add(box, "pre"), "code"), Excerpt.joined(lines));
  }

  function table(parent, lines) {
    const grid = add(add(parent, "div", "table"), "table");
    for (const line of lines) {
      const row = add(grid, "tr"), cells = line.split(/(?<!\\)\|/);
      cells.forEach((cell, index) => {
        const isEdge = (index === 0 || index === cells.length - 1) && !cell.text.trim();
        if (!isEdge) inline(add(row, line === lines[0] ? "th" : "td"), cell, 0);
      });
    }
  }

  function inline(parent, excerpt, depth) {
    let done = 0;
    for (const found of depth < DEEPEST ? excerpt.text.matchAll(INLINE) : []) {
      const kind = ["escaped", "code", "label", "strong", "del", "em"].find((name) => found.groups[name]);
      const inner = excerpt.slice(...found.indices.groups[kind]);
      paint(parent, excerpt.slice(done, found.index));
      done = found.index + found[0].length;
      if (kind === "escaped") paint(parent, inner);
      else if (kind === "code") paint(add(parent, "code"), inner);
      else inline(kind === "label" ? link(parent, found.groups.href) : add(parent, kind), inner, depth + 1);
    }
    paint(parent, excerpt.slice(done));
  }

  // An image becomes a link too, so that no answer can make the page fetch anything.
  function link(parent, href) {
    return Object.assign(add(parent, "a"), {href, title: href, target: "_blank", rel: "noreferrer"});
  }
}
