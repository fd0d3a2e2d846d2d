// Turns markdown-it's tokens into elements. The text is cut from the answer itself, so it is never altered.
const PARSER = markdownit({breaks: true}).disable(["escape", "entity", "reference"]);
// An image becomes a link too, so that no answer can make the page fetch anything.
PARSER.disable("image");
PARSER.validateLink = (href) => /^(https?:\/\/|mailto:)/i.test(href);
PARSER.normalizeLink = PARSER.normalizeLinkText = (text) => text;

// Characters that models mean literally but Markdown takes for markup: a**2, src/*.py, \*, __init__.
const LITERAL = /(?<=[\w)\]])\*+(?=[\w(\[])|(?<=[\\/])\*+(?=\S)|(?<=\\)\*|\*+(?=\/)|_/g;
const CODE_SPAN = /(?<!`)(`{1,2})[^`\n]+\1(?!`)/g;
const PLACEHOLDER = "\uE000";

// Replaces the characters that the parser must not act on, keeping every offset the same.
function masked(source) {
  return source
    .replace(LITERAL, (marks) => PLACEHOLDER.repeat(marks.length))
    .replace(CODE_SPAN, (span) => span.replaceAll("|", PLACEHOLDER))
    .replace(/[\0\r]/g, " ");
}

const wordCharacters = (text) => text.replace(/[^\p{L}\p{N}]/gu, "").length;
// The source text that survives in a token.
const keptBy = (token) => token.children?.map(keptBy).join("")
  ?? token.content + (token.type === "link_open" && token.info ? "" : token.info + (token.attrGet("href") ?? ""));

// Renders `source` into `root`. `paint(parent, start, end)` writes a range of the source.
function markdown(root, source, paint) {
  const parsed = masked(source);
  const lineStarts = [0, ...[...parsed.matchAll(/\n/g)].map((found) => found.index + 1)];
  let parent = root, at = 0;

  // Tokens have no offsets, but their text follows the source's order.
  function locate(text) {
    const start = parsed.indexOf(text, at);
    return start < 0 ? null : [start, at = start + text.length];
  }

  function write(into, text) {
    for (const piece of text.match(/[^\n]+|\n/g) ?? []) {
      // The parser may have turned a tab or a line's end into spaces, or dropped the \ of a \|.
      const isWhole = parsed.slice(at, parsed.indexOf("\n", at + piece.length + 200) >>> 0).includes(piece);
      for (const part of isWhole ? [piece] : piece.match(/ +|[^ |]+|\|/g)) {
        const range = isWhole || part.trim() ? locate(part) : null;
        range ? paint(into, ...range) : into.append(part);
      }
    }
  }

  function open(token) {
    if (token.type === "table_open") parent = add(parent, "div", "table");
    // The page's own title is its only h1.
    parent = add(parent, token.tag.replace(/^h([1-5])$/, (_, level) => `h${+level + 1}`));
    if (token.type === "list_item_open" && token.info) {
      parent.value = Number(token.info);
      locate(token.info);
    }
    if (token.type === "link_open") {
      const start = parsed.indexOf(token.attrGet("href"), at);
      const href = start < 0 ? token.attrGet("href") : source.substr(start, token.attrGet("href").length);
      Object.assign(parent, {href, title: href, target: "_blank", rel: "noreferrer"});
    }
  }

  function code(token) {
    const box = add(parent, "div", "code");
    write(add(box, "span", "quiet"), token.info.trim());
    add(box, "button", "copy", "Copy").type = "button";
    if (token.type === "fence") at = lineStarts[token.map[0] + 1] ?? parsed.length;
    write(add(add(box, "pre"), "code"), token.content.replace(/\n$/, ""));
  }

  function draw(token) {
    if (token.map) at = Math.max(at, lineStarts[token.map[0]]);
    if (token.children) token.children.forEach(draw);
    else if (token.nesting > 0) open(token);
    else if (token.nesting < 0) parent = (token.type === "table_close" ? parent.parentNode : parent).parentNode;
    else if (token.type === "text") write(parent, token.content);
    else if (token.type === "code_inline") write(add(parent, "code"), token.content);
    else if (token.tag === "code") code(token);
    else if (token.tag === "br") parent.append("\n");
    else add(parent, token.tag);
  }

  const blocks = [];
  for (const token of PARSER.parse(parsed, {})) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  for (const tokens of blocks) {
    const [start, end] = tokens[0].map.map((line) => lineStarts[line] ?? parsed.length);
    // Markdown drops some text, such as a row's surplus cells. Such a block is shown as it was written.
    const isWhole = wordCharacters(tokens.map(keptBy).join("")) >= wordCharacters(parsed.slice(start, end));
    isWhole ? tokens.forEach(draw) : paint(add(root, "p"), start, end);
  }
}
