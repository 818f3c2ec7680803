// What a person is asked when their text cannot be saved as it is.

import { keepDraft } from "./drafts.js";

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function choice(name, value, ...shown) {
  return element("label", {}, element("input", { type: "radio", name, value, required: true }), ...shown);
}

/** Shows a panel below `form`. Its button passes what was chosen to `settle`. */
function ask(form, { title, advice, choices = [], button }, settle) {
  const panel = element("form", { className: "clash", tabIndex: -1 },
    element("h3", {}, title),
    element("p", { className: "muted" }, `Nothing was saved, and nothing is lost. ${advice}`),
    ...choices,
    element("button", { className: "primary" }, button),
  );
  panel.dataset.own = "";
  panel.addEventListener("submit", (event) => {
    event.preventDefault();
    const chosen = new FormData(panel);
    panel.remove();
    settle(chosen);
  });
  const home = form.closest("article, section, .notice");
  home.querySelector(".clash")?.remove();
  home.append(panel);
  panel.focus({ preventScroll: true });
  panel.scrollIntoView({ block: "nearest" });
}

/** Shows each clash with both sides. `settle` gets the text that the choices come to. */
export function showClash(form, { passages, actors, error }, settle) {
  const others = actors.join(", ");
  const choices = passages.flatMap(({ yours, theirs, field }, name) => {
    if (yours === theirs) return [];
    const text = (content) => element("pre", {}, content || "(removed)");
    return element("div", { className: "sides" },
      ...(field ? [element("code", {}, field)] : []),
      choice(name, "yours", form.dataset.mine ?? "Yours", text(yours)),
      choice(name, "theirs", `By ${others}`, text(theirs)),
      ...(field || !yours || !theirs ? [] : [choice(name, "both", "Keep both")]),
    );
  });
  const title = `${others} changed the same ${passages.some(({ field }) => field) ? "fields" : "lines"}`;
  const advice = choices.length ? "Choose what stays; all other changes are merged." : error;
  const button = "editor" in form.dataset ? "Put into the editor" : "Accept with these choices";
  ask(form, { title, advice, choices, button }, (chosen) => {
    const text = passages.map(({ yours, theirs }, name) => {
      const both = yours + (yours.endsWith("\n") ? "" : "\n") + theirs;
      return { theirs, both }[chosen.get(name)] ?? yours;
    });
    settle(text.join(""));
  });
}

export function showFolderClash(form, { error }, settle) {
  const verb = form.dataset.folder;
  const sides = element("div", { className: "sides" },
    choice("on_clash", "skip", `Keep my versions of these files, and ${verb.toLowerCase()} the rest`),
    choice("on_clash", "overwrite", verb === "Accept" ? "Overwrite mine with the run's" : "Overwrite mine"),
  );
  const choices = [element("pre", {}, error), sides];
  const asked = { title: "The folder has changed too", advice: "Choose what stays.", choices, button: `${verb} with this choice` };
  ask(form, asked, (chosen) => settle(Object.fromEntries(chosen)));
}

export function offerRestoring(form, restore) {
  const button = `Restore it and ${"mine" in form.dataset ? "accept" : "save"}`;
  ask(form, { title: "This artifact was archived", advice: "It takes changes again once it is restored.", button }, restore);
}

export function takeSettled(editor, text, base) {
  editor.elements.text.value = text;
  editor.elements.base.value = base;
  editor.querySelector("[data-note]").textContent = `This now builds on version ${base}. Check it before you send it.`;
  editor.elements.text.focus();
  keepDraft(editor);
}

// A clash's sides would undo what is typed now.
document.querySelector("[data-editor]")?.addEventListener("input", () => document.querySelector(".clash")?.remove());
