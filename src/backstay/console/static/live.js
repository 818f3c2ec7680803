// Keeps the page current: fetch it again, and patch in what differs.

import { restoreDrafts } from "./drafts.js";
import { call, fetchPage, localCopy, root } from "./session.js";

const main = document.querySelector("main");
const offline = document.querySelector("#offline");
let stream, timer, loading, again;
let took = 0;

const SIGNED_OUT = "You are signed out. Reload to sign in.";
const TROUBLE = { 401: SIGNED_OUT, 403: SIGNED_OUT, 404: "This is no longer in the store." };
const SET_HERE = ["open", "disabled", "readonly", "style", "data-typed"];

/** Changes `old` to match `next`. What a person opened or typed stays as it is. */
function patch(old, next) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  if (old.matches("[data-keep]") || old.isEqualNode(next)) return;
  // A card that has been decided keeps its height, so that no other slides into its place.
  if (old.dataset.outcome && !next.dataset.outcome) old.style.minHeight = `${old.offsetHeight}px`;
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (SET_HERE.includes(name) || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  if (old.matches("textarea")) return;
  if (old.matches("[data-holds]")) return patchHeld(old, next);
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

/** In a list of things to act on, nothing leaves or moves, and what is new comes last. */
function patchHeld(list, next) {
  for (const item of list.children) item.classList.toggle("gone", !next.children.namedItem(item.id));
  for (const item of [...next.children]) {
    const known = list.children.namedItem(item.id);
    known ? patch(known, item) : list.append(item);
  }
}

/** Puts into `next` the cards that no longer wait, each as its own page now has it. */
async function addOutcomes(next) {
  const left = [...main.querySelectorAll("[data-holds] > [data-outcome]")].filter(({ id }) => !next.getElementById(id));
  await Promise.all(left.map(async (card) => {
    const own = await fetchPage({ address: card.dataset.outcome }).catch(() => ({}));
    const decided = own.next?.getElementById(card.id);
    if (decided) next.getElementById(card.parentNode.id)?.append(decided);
  }));
}

/** Makes a change, and scrolls so that what is under the pointer, or is being typed, stays put. */
function holdingStill(change) {
  const pointed = main.querySelectorAll(":is(a, button, summary, details, article):hover");
  const used = [...main.querySelectorAll("article textarea:focus"), ...pointed];
  const tops = used.map((each) => each.getBoundingClientRect().top);
  change();
  const held = used.findLast((each) => each.offsetParent);
  const shift = held ? Math.round(held.getBoundingClientRect().top - tops[used.indexOf(held)]) : 0;
  const box = held?.closest(".talk, .paths");
  if (shift > 0 && !box) document.body.style.minHeight = `${scrollY + innerHeight + shift}px`;
  if (shift) (box ?? window).scrollBy(0, shift);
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
    if ("exact" in time.dataset) time.textContent = time.title;
    else if (Math.abs(seconds) > 14 * 86400) time.textContent = date.toLocaleDateString();
    else time.textContent = unit ? relative.format(Math.trunc(seconds / size), unit) : "just now";
  }
}

function arrived() {
  // The address names what the server chose to open, so that it cannot choose again.
  const { address } = main.dataset;
  if (address && address !== location.search) history.replaceState(history.state, "", address);
  restoreDrafts();
  for (const image of main.querySelectorAll("img[data-source]:not([src])")) {
    localCopy(image.dataset.source).then((copy) => (image.src = copy), () => {}); // the next load tries again
  }
}

/** Whether the reader is at the end of a live timeline, with no result open. */
function isFollowing() {
  const isAtEnd = scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 40;
  return isAtEnd && main.querySelector("[data-follow]:not(:has(details[open]))");
}

async function load() {
  const here = location.href;
  const address = new URL(here);
  const timeline = main.querySelector("[data-first]");
  if (timeline && !isFollowing()) address.searchParams.set("first", timeline.dataset.first);
  const { response, next } = await fetchPage({ address }).catch(() => ({}));
  if (response?.ok && response.redirected) return location.replace(response.url);
  offline.hidden = Boolean(next?.querySelector("#rail"));
  if (!offline.hidden) return (offline.textContent = TROUBLE[response?.status] ?? "Reconnecting…");
  await addOutcomes(next);
  const follows = isFollowing();
  const dropsSteps = timeline && next.querySelector("[data-first]")?.dataset.first !== timeline.dataset.first;
  if (here !== location.href || (dropsSteps && !follows && !address.searchParams.has("first"))) return (again = true);
  const focused = document.activeElement;
  localise(next);
  patch(document.querySelector("#rail"), next.querySelector("#rail"));
  holdingStill(() => patch(main, next.querySelector("main")));
  arrived();
  if (!focused.isConnected) main.focus({ preventScroll: true });
  if (follows) scrollTo(0, document.documentElement.scrollHeight);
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
  typeof text === "string" && typing?.textContent ? (typing.textContent = text) : refresh();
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
arrived();
listen();
