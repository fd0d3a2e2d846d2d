// DOM helpers. Text enters the page only as text nodes, and so is never parsed as HTML.
const $ = (id) => document.getElementById(id);

function add(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.textContent = text;
  return parent.appendChild(element);
}

async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {  // navigator.clipboard is missing on a plain HTTP page from another machine
    addEventListener("copy", (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }, {once: true});
    document.execCommand("copy");
  }
  const label = button.label ??= button.textContent;
  button.textContent = "Copied";
  setTimeout(() => { button.textContent = label; }, 1500);
}

// Estimates, in words, the time for `left` units of work, given that `done` units took `seconds`.
function timeLeft(left, done, seconds) {
  const estimate = Math.ceil(left * seconds / done);
  if (!(done > 0 && estimate > 0)) return "";
  return `, about ${estimate < 100 ? `${estimate} s` : `${Math.round(estimate / 60)} min`} left`;
}

// Redraws `parent` with `fill`. Unchanged children stay, so they can be selected and clicked meanwhile.
function update(parent, fill) {
  const fresh = document.createElement("div");
  fill(fresh);
  const children = [...fresh.childNodes];
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}
