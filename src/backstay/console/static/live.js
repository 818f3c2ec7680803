// Keeps the page current: fetch it again, and patch in what differs.

import { call, fetchPage, localCopy, root } from "./session.js";

const main = document.querySelector("main");
const offline = document.querySelector("#offline");
let stream, timer, loading, again;
let took = 0;

const SIGNED_OUT = "You are signed out. Reload to sign in.";
const TROUBLE = { 401: SIGNED_OUT, 403: SIGNED_OUT, 404: "This is no longer in the store." };

/** Changes `old` to match `next`. What a person opened or typed stays as it is. */
function patch(old, next) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  if (old.matches("[data-keep], textarea") || old.isEqualNode(next)) return;
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || name === "disabled" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  // An element with an id is never reused for another, so a click cannot land on a newcomer.
  const wanted = [...next.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  const known = new Map();
  for (const node of [...old.childNodes]) {
    if (node.id) ids.has(node.id) ? known.set(node.id, node) : node.remove();
  }
  let at = old.firstChild;
  for (const node of wanted) {
    const isAlike = at?.nodeName === node.nodeName && !at.id && !at.matches?.("[data-own]");
    const match = node.id ? known.get(node.id) : isAlike && at;
    while (match && at && at !== match && !at.id) at = dropped(at);
    if (!match) {
      old.insertBefore(node, at);
      continue;
    }
    match === at ? (at = at.nextSibling) : old.insertBefore(match, at);
    patch(match, node);
  }
  while (at) at = dropped(at);
}

function dropped(node) {
  const following = node.nextSibling;
  if (!node.matches?.("[data-own]")) node.remove(); // the script's own additions stay
  return following;
}

const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });

function localise(scope) {
  for (const time of scope.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const seconds = (date - Date.now()) / 1000;
    const units = [["day", 86400], ["hour", 3600], ["minute", 60]];
    const [unit, size] = units.find(([, size]) => Math.abs(seconds) >= size) ?? [];
    time.title = date.toLocaleString();
    if (Math.abs(seconds) > 14 * 86400) time.textContent = date.toLocaleDateString();
    else time.textContent = unit ? relative.format(Math.trunc(seconds / size), unit) : "just now";
  }
}

function showPictures() {
  for (const image of main.querySelectorAll("img[data-source]:not([src])")) {
    localCopy(image.dataset.source).then((copy) => (image.src = copy), () => {}); // the next load tries again
  }
}

async function load() {
  const address = location.href;
  const { response, next } = await fetchPage().catch(() => ({}));
  if (response?.ok && response.redirected) return location.replace(response.url);
  offline.hidden = Boolean(next?.querySelector("#rail"));
  if (!offline.hidden) {
    offline.textContent = TROUBLE[response?.status] ?? "Reconnecting…";
  } else if (address === location.href) {
    const page = document.documentElement;
    const follows = scrollY > 0 && scrollY + innerHeight >= page.scrollHeight - 40;
    const focused = document.activeElement;
    localise(next);
    patch(document.querySelector("#rail"), next.querySelector("#rail"));
    patch(main, next.querySelector("main"));
    showPictures();
    // Not to the next card's button: a repeated key must not decide what nobody has read.
    if (!focused.isConnected) main.focus({ preventScroll: true });
    if (follows && document.querySelector("[data-follow]")) scrollTo(0, page.scrollHeight);
  }
}

/** Any number of calls during one load make one more. */
export async function refresh() {
  again = Boolean(loading);
  if (loading) return;
  clearTimeout(timer);
  const began = performance.now();
  await (loading = load());
  took = performance.now() - began;
  // Rest for as long as it took, so that a busy run cannot keep the server busy.
  await new Promise((done) => setTimeout(done, Math.max(100, took)));
  loading = null;
  again ? refresh() : listen();
}

/** Reads the event stream until it ends. `EventSource` could not send the token. */
async function follow(source, signal) {
  const response = await call(`${root}/api/events${source}`, { signal });
  if (!response.ok) return new Promise((done) => setTimeout(done, 10000)); // polling goes on meanwhile
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const data = frame.split("\n").find((line) => line.startsWith("data: "));
      if (data) hear(JSON.parse(data.slice("data: ".length)));
    }
  }
}

function hear({ threads }) {
  const text = threads?.[document.querySelector("#chat")?.dataset.thread];
  const typing = document.querySelector("#typing");
  typeof text === "string" && typing ? (typing.textContent = text) : refresh();
}

function listen() {
  clearTimeout(timer);
  // A browser allows six connections to a host, so tabs that nobody sees give theirs up.
  const source = !document.hidden && offline.hidden && main.dataset.stream;
  if (!source) stream?.abort();
  if (source && !stream) {
    stream = new AbortController();
    follow(source, stream.signal).catch(() => {}).then(() => {
      stream = null;
      if (!document.hidden) setTimeout(refresh, 1000);
    });
  }
  const pause = Math.max(source ? 4000 : 2000, Math.min(10 * took, 15000));
  if (!document.hidden) timer = setTimeout(refresh, pause);
}

document.addEventListener("visibilitychange", () => (document.hidden ? listen() : refresh()));
localise(document);
showPictures();
listen();
