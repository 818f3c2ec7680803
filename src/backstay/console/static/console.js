// Forms that call the API, filters, and the keyboard.

import { begunFor, dropDraft, keepDraft, unanswered } from "./drafts.js";
import { element, offerRestoring, showClash, showFolderClash, takeSettled } from "./editing.js";
import { refresh } from "./live.js";
import { call, knownTokens, localCopy, signOut } from "./session.js";

const toast = document.querySelector("#toast");
let toastTimer, filterTimer, previousKey;

function announce(text, seconds = Math.max(4, text.length / 15)) {
  toast.textContent = text;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), seconds * 1000);
}

function complain(form, text) {
  const message = element("p", { className: "problem", role: "alert" }, text);
  message.dataset.own = "";
  form.append(message);
  message.scrollIntoView({ block: "nearest" });
}

/** JSON fields are sent as typed, since parsing them would round large numbers. */
function bodyOf(form) {
  const fields = [...form.elements].filter((field) => field.name).map((field) => {
    const isJson = "json" in field.dataset;
    if (isJson) JSON.parse(field.value);
    return `${JSON.stringify(field.name)}: ${isJson ? field.value : JSON.stringify(field.value)}`;
  });
  return `{${fields.join(", ")}}`;
}

async function attempt(form, request) {
  unanswered.set(form, request);
  keepDraft(form);
  const headers = { "Content-Type": "application/json", "Idempotency-Key": request.key };
  const response = await call(request.api, { method: form.dataset.method ?? "POST", headers, body: request.body });
  if (response.status < 500) unanswered.delete(form);
  keepDraft(form);
  return { response, answer: await response.json().catch(() => ({})) };
}

/** A request that got no answer may have arrived. Sent again with its key, it counts once. */
async function sendOnce(form, given) {
  const body = () => (given ? JSON.stringify(given) : bodyOf(form));
  const filledIn = [...form.querySelectorAll("textarea, select, input:not([type=hidden])")];
  const meant = filledIn.map((field) => field.value).join("\n") || body();
  const earlier = unanswered.get(form);
  if (earlier?.meant === meant) return attempt(form, earlier);
  if (earlier && "editor" in form.dataset) {
    const { answer } = await attempt(form, earlier); // what was typed since then builds on it
    if (answer.action && !answer.merged) form.elements.base.value = answer.version;
  }
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return attempt(form, { api: form.dataset.api, body: body(), key, meant });
}

/** Whether the chat's composer now leads elsewhere than the text in it was meant to go. */
function hasMovedOn(form) {
  const isRepeat = unanswered.get(form)?.meant === form.elements.text?.value; // it goes where it went before
  return form.dataset.movedOn && !isRepeat && (begunFor.get(form) ?? form.dataset.api) !== form.dataset.api;
}

async function send(form, given, { restore = false } = {}) {
  const isEditor = "editor" in form.dataset;
  const buttons = [...form.querySelectorAll("button")];
  const typed = [...form.querySelectorAll("textarea")];
  if (buttons.some((button) => button.disabled)) return;
  form.querySelector(".problem")?.remove();
  if (hasMovedOn(form)) {
    begunFor.delete(form);
    keepDraft(form);
    return complain(form, form.dataset.movedOn);
  }
  let response, answer;
  try {
    buttons.forEach((button) => (button.disabled = true));
    typed.forEach((field) => (field.readOnly = true));
    if (restore) await call(form.dataset.restore, { method: "POST" });
    ({ response, answer } = await sendOnce(form, given));
  } catch (error) {
    const isSyntax = error instanceof SyntaxError;
    return complain(form, isSyntax ? `That is not JSON. ${error.message}` : "The server did not answer. Try again.");
  } finally {
    buttons.forEach((button) => (button.disabled = false));
    typed.forEach((field) => (field.readOnly = false));
  }
  if (answer.archived && !response.ok && !restore) {
    offerRestoring(form, () => send(form, given, { restore: true }));
  } else if (answer.passages?.length) {
    const base = answer.current;
    showClash(form, answer, (text) => (isEditor ? takeSettled(form, text, base) : send(form, { text, base })));
  } else if (answer.code === "version_conflict" && "folder" in form.dataset) {
    showFolderClash(form, answer, (chosen) => send(form, { ...JSON.parse(bodyOf(form)), ...chosen }));
  } else if (answer.code === "already_decided") {
    announce(answer.error, 10);
    refresh();
  } else if (!response.ok) {
    complain(form, answer.error ?? `The server refused this, with status ${response.status}.`);
  } else if (isEditor) {
    sessionStorage.setItem("backstay.toast", answer.merged ? "Saved, and merged with other changes." : form.dataset.done);
    leave(form);
  } else if (form.dataset.opens) {
    const { id, caveats = [] } = answer.fork ?? answer;
    sessionStorage.setItem("backstay.toast", [form.dataset.done, ...caveats].join(" "));
    leave(form, form.dataset.opens + encodeURIComponent(id));
  } else {
    const card = form.closest("article[data-row]");
    (card?.querySelectorAll("form") ?? [form]).forEach(dropDraft);
    card?.focus({ preventScroll: true });
    if (form.dataset.done) announce(form.dataset.done);
    refresh();
  }
}

function leave(form, address = form.dataset.then) {
  dropDraft(form);
  location.href = address;
}

function filter(form) {
  if (!form.checkValidity()) return;
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}`);
  refresh();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("[data-api], [data-filter]")) return;
  event.preventDefault();
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  form.dataset.api ? send(form) : filter(form);
});

document.addEventListener("input", ({ target }) => {
  if (!target.form?.matches("[data-filter]")) return;
  clearTimeout(filterTimer);
  filterTimer = setTimeout(filter, 150, target.form);
});

document.addEventListener("click", (event) => {
  const { target } = event;
  // The second half of a double click would land on whatever the first brought there.
  if (event.detail > 1 && target.closest("[data-api] button")) return event.preventDefault();
  const action = target.closest("[data-do]")?.dataset.do;
  if (action === "theme") {
    const page = document.documentElement;
    const isDark = (page.dataset.theme || (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
    localStorage.setItem("backstay.theme", (page.dataset.theme = isDark ? "light" : "dark"));
  } else if (action === "chat") {
    document.documentElement.classList.toggle("chat-open");
  } else if (action === "sign-out") {
    if (confirm("Sign out in all tabs? That revokes their tokens, so you will need a new one to come back.")) signOut();
  } else if (action === "download") {
    const { source, name } = target.dataset;
    localCopy(source).then((href) => element("a", { href, download: name }).click(), (error) => announce(error.message));
  } else if (action === "discard") {
    const { value, defaultValue } = target.form.elements.text;
    if (value === defaultValue || confirm("Discard what you typed?")) leave(target.form);
  }
});

document.addEventListener("toggle", ({ target }) => {
  // One that opens to show a draft must not take the focus.
  if (target.open && target.matches(":focus-within")) target.querySelector("textarea, input:not([type=hidden])")?.focus();
}, true);

document.querySelector("#composer")?.addEventListener("input", () => document.documentElement.classList.add("chat-open"));

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const editor = document.querySelector("[data-editor]");
  const hasModifier = event.ctrlKey || event.metaKey;
  const isTouch = matchMedia("(pointer: coarse)").matches; // there Enter is the only way to a new line
  const sends = hasModifier || (target.matches("[data-enter]") && !event.shiftKey && !isTouch);
  const rows = [...document.querySelectorAll("[data-row]")];
  const follows = previousKey;
  previousKey = null;
  if (key === "s" && hasModifier && editor) editor.requestSubmit();
  else if (key === "Enter" && sends && target.form && !event.isComposing) target.form.requestSubmit();
  else if (key === "Escape") return target.blur();
  else if (hasModifier || event.altKey || target.matches("input, textarea, select")) return;
  else if (follows === "g") document.querySelector(`[data-key="${CSS.escape(key)}"]`)?.click();
  else if (key === "/") document.querySelector("[type=search], .composer textarea")?.focus();
  else if (key === "j" || key === "k") rows[rows.indexOf(target.closest("[data-row]")) + (key === "j" ? 1 : -1)]?.focus();
  else return (previousKey = key);
  event.preventDefault();
});

document.querySelector("#paths [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
document.documentElement.classList.toggle("has-token", knownTokens().some(Boolean));
if (sessionStorage.getItem("backstay.toast")) announce(sessionStorage.getItem("backstay.toast"));
sessionStorage.removeItem("backstay.toast");
