// Forms that call the API, filters, and the keyboard.

import { element, leaveEditor, showClash, takeSettled } from "./editing.js";
import { refresh } from "./live.js";
import { call, knownTokens, localCopy, signOut } from "./session.js";

const toast = document.querySelector("#toast");
let toastTimer, filterTimer, previousKey;

function announce(text, seconds = 4) {
  toast.textContent = text;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), seconds * 1000);
}

function complain(form, text) {
  const message = element("p", { className: "problem", role: "alert" }, text);
  message.dataset.own = "";
  form.append(message);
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

async function send(form, given) {
  const isEditor = "editor" in form.dataset;
  const buttons = [...form.querySelectorAll("button")];
  const typed = [...form.querySelectorAll("textarea, input:not([type=hidden])")];
  if (buttons.some((button) => button.disabled)) return;
  form.querySelector(".problem")?.remove();
  let response, answer;
  try {
    const body = given ? JSON.stringify(given) : bodyOf(form);
    buttons.forEach((button) => (button.disabled = true));
    typed.forEach((field) => (field.readOnly = true));
    const headers = { "Content-Type": "application/json" };
    response = await call(form.dataset.api, { method: form.dataset.method ?? "POST", headers, body });
    answer = await response.json().catch(() => ({}));
  } catch (error) {
    const isSyntax = error instanceof SyntaxError;
    return complain(form, isSyntax ? `That is not JSON. ${error.message}` : "The server did not answer. Try again.");
  } finally {
    buttons.forEach((button) => (button.disabled = false));
    typed.forEach((field) => (field.readOnly = false));
  }
  if (answer.passages?.length) {
    const base = answer.current;
    showClash(form, answer, (text) => (isEditor ? takeSettled(text, base) : send(form, { text, base })));
    if (!answer.passages.some(({ yours, theirs }) => yours !== theirs)) complain(form, answer.error);
  } else if (answer.code === "already_decided") {
    announce(answer.error, 10); // its card is about to go
    refresh();
  } else if (!response.ok) {
    complain(form, answer.error ?? `The server refused this, with status ${response.status}.`);
  } else if (isEditor) {
    sessionStorage.setItem("backstay.toast", answer.merged ? "Saved, and merged with other changes." : "Saved.");
    leaveEditor();
  } else {
    form.reset();
    if (form.dataset.done) announce(form.dataset.done);
    refresh();
  }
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
  // The second half of a double click would land on the card that moved up.
  if (event.detail > 1 && target.closest("[data-api] button")) return event.preventDefault();
  const action = target.closest("[data-do]")?.dataset.do;
  if (action === "theme") {
    const page = document.documentElement;
    const isDark = (page.dataset.theme || (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
    localStorage.setItem("backstay.theme", (page.dataset.theme = isDark ? "light" : "dark"));
  } else if (action === "sign-out") {
    if (confirm("Sign out? You will need a token to come back.")) signOut();
  } else if (action === "download") {
    const { source, name } = target.dataset;
    localCopy(source).then((href) => element("a", { href, download: name }).click(), (error) => announce(error.message));
  } else if (action === "discard") {
    const { value, defaultValue } = target.form.elements.text;
    if (value === defaultValue || confirm("Discard what you typed?")) leaveEditor();
  }
});

document.addEventListener("toggle", ({ target }) => {
  if (target.open) target.querySelector("textarea, input:not([type=hidden])")?.focus();
}, true);

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const editor = document.querySelector("[data-editor]");
  const hasModifier = event.ctrlKey || event.metaKey;
  const sends = hasModifier || (target.matches("[data-enter]") && !event.shiftKey);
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
