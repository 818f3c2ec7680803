// The editor's draft, which outlives the page, and the two sides of a clash.

const editor = document.querySelector("[data-editor]");
const key = editor && `backstay.draft\n${editor.dataset.draft}`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function keepDraft() {
  const { text, base } = editor.elements;
  try {
    localStorage.setItem(key, JSON.stringify({ text: text.value, base: base.value }));
    window.onbeforeunload = null;
  } catch {
    window.onbeforeunload = (event) => event.preventDefault(); // there is no room for it
  }
}

export function leaveEditor() {
  localStorage.removeItem(key);
  window.onbeforeunload = null;
  location.href = editor.dataset.then;
}

/** Shows each clash with both sides. `settle` gets the text that the choices come to. */
export function showClash(form, clash, settle) {
  const mine = form.dataset.mine ?? "Yours";
  const theirs = clash.actors.join(", ");
  const panel = element("form", { className: "clash", tabIndex: -1 });
  panel.dataset.own = "";
  panel.append(
    element("h3", {}, `${theirs} changed the same lines`),
    element("p", { className: "muted" }, "Nothing was saved, and nothing is lost. Choose what stays; all other changes are merged."),
  );
  clash.passages.forEach((passage, name) => {
    if (passage.yours === passage.theirs) return;
    const side = (value, label, ...shown) =>
      element("label", {}, element("input", { type: "radio", name: `side${name}`, value, required: true }), label, ...shown);
    const text = (content) => element("pre", {}, content || "(removed)");
    panel.append(
      element("div", { className: "sides" },
        side("yours", mine, text(passage.yours)),
        side("theirs", `By ${theirs}`, text(passage.theirs)),
        side("both", "Keep both"),
      ),
    );
  });
  panel.append(element("button", { className: "primary" }, form === editor ? "Put into the editor" : "Accept with these choices"));
  panel.addEventListener("submit", (event) => {
    event.preventDefault();
    const chosen = new FormData(panel);
    const text = clash.passages.map(({ yours, theirs }, name) => {
      const both = yours + (yours && !yours.endsWith("\n") ? "\n" : "") + theirs;
      return { theirs, both }[chosen.get(`side${name}`)] ?? yours;
    });
    panel.remove();
    settle(text.join(""));
  });
  const home = form.closest("article, section");
  home.querySelector(".clash")?.remove();
  home.append(panel);
  panel.focus({ preventScroll: true });
  panel.scrollIntoView({ block: "nearest" });
}

export function takeSettled(text, base) {
  editor.elements.text.value = text;
  editor.elements.base.value = base;
  editor.querySelector("[data-note]").textContent = `This now builds on version ${base}. Check it, and save.`;
  editor.elements.text.focus();
  keepDraft();
}

if (editor) {
  const draft = JSON.parse(localStorage.getItem(key));
  if (draft && draft.text !== editor.elements.text.defaultValue) {
    editor.elements.text.value = draft.text;
    editor.elements.base.value = draft.base;
    editor.querySelector("[data-note]").textContent = "Your unsaved draft is back.";
  }
  editor.addEventListener("input", () => {
    document.querySelector(".clash")?.remove(); // its sides would undo what is typed now
    keepDraft();
  });
}
