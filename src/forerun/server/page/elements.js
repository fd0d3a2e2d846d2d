// Text enters the page only through `add`, and so always stays text.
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
  } catch {  // there is no clipboard object on a plain HTTP page of another machine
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

// `done` is how much of it has been done in those `seconds`.
function timeLeft(left, done, seconds) {
  const estimate = Math.ceil(left * seconds / done);
  if (!(done > 0 && estimate > 0)) return "";
  return `, about ${estimate < 100 ? `${estimate} s` : `${Math.round(estimate / 60)} min`} left`;
}

// Leaves alone what is unchanged, so that it can be selected and clicked while an answer grows.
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
