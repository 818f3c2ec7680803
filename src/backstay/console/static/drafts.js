// What a person has typed and not yet sent. It outlives the page.
//
// A tab keeps its own drafts, and a new tab takes the latest. A form with `data-draft` has one
// textarea. Its draft also holds a request that got no answer, so that it can be repeated exactly.

const PREFIX = `backstay.draft\n${document.querySelector("#rail").dataset.person}\n`;
const places = [sessionStorage, localStorage];
const restored = new WeakSet();

/** By form, the request that the server has not answered. */
export const unanswered = new WeakMap();

/** By form, where its text was bound when typing began. A live update can point it elsewhere. */
export const begunFor = new WeakMap();

export function keepDraft(form) {
  if (!form?.dataset.draft) return;
  const key = PREFIX + form.dataset.draft;
  const field = form.querySelector("textarea");
  window.onbeforeunload = null;
  if (!field.toggleAttribute("data-typed", field.value !== field.defaultValue)) {
    begunFor.delete(form);
    return places.forEach((place) => place.removeItem(key));
  }
  if (!begunFor.get(form)) begunFor.set(form, form.dataset.api);
  const draft = { text: field.value, base: form.elements.base?.value, sent: unanswered.get(form), api: begunFor.get(form) };
  try {
    places.forEach((place) => place.setItem(key, JSON.stringify(draft)));
  } catch {
    window.onbeforeunload = (event) => event.preventDefault(); // there is no room for it
  }
}

export function dropDraft(form) {
  form.reset();
  keepDraft(form);
}

export function restoreDrafts() {
  for (const form of document.querySelectorAll("[data-draft]")) {
    if (restored.has(form)) continue;
    restored.add(form);
    const kept = places.map((place) => place.getItem(PREFIX + form.dataset.draft)).find(Boolean);
    const draft = JSON.parse(kept ?? null);
    const field = form.querySelector("textarea");
    if (!draft || draft.text === field.defaultValue) continue;
    field.value = draft.text;
    field.toggleAttribute("data-typed");
    if (draft.base) form.elements.base.value = draft.base;
    unanswered.set(form, draft.sent);
    begunFor.set(form, draft.api);
    form.closest("details")?.setAttribute("open", "");
    form.querySelector("[data-note]")?.replaceChildren("Your unsaved draft is back.");
  }
}

document.addEventListener("input", ({ target }) => keepDraft(target.form));

// Another tab has dropped a draft that this one still has.
addEventListener("storage", ({ key, newValue }) => {
  const own = key?.startsWith(PREFIX) && newValue === null && sessionStorage.getItem(key);
  if (own) localStorage.setItem(key, own);
});
