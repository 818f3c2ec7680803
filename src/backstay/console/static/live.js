// Keeps the page current: fetch it again, and patch in what differs.

export const root = document.documentElement.dataset.root;
const main = document.querySelector("main");
const offline = document.querySelector("#offline");
let stream, timer, loading, again;
let took = 0;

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

async function load() {
  const address = location.href;
  const response = await fetch(address, { headers: { Accept: "text/html" } }).catch(() => null);
  const html = response?.ok ? await response.text().catch(() => null) : null;
  const next = html && new DOMParser().parseFromString(html, "text/html");
  offline.hidden = Boolean(next?.querySelector("#rail"));
  if (!offline.hidden) {
    const isRefused = [401, 403].includes(response?.status);
    offline.textContent = isRefused ? "You are signed out. Reload to sign in." : "Reconnecting…";
  } else if (address === location.href) {
    const page = document.documentElement;
    const follows = scrollY > 0 && scrollY + innerHeight >= page.scrollHeight - 40;
    localise(next);
    patch(document.querySelector("#rail"), next.querySelector("#rail"));
    patch(main, next.querySelector("main"));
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

function listen() {
  clearTimeout(timer);
  // A browser allows six connections to a host, so tabs that nobody sees give theirs up.
  const source = !document.hidden && main.dataset.stream;
  if (!source || stream?.readyState === EventSource.CLOSED) {
    stream?.close();
    stream = null;
  }
  if (source && !stream) {
    stream = new EventSource(`${root}/api/events${source}`);
    stream.onmessage = refresh;
    stream.onerror = () => offline.hidden && refresh();
    stream.addEventListener("live", ({ data }) => {
      const text = JSON.parse(data).threads?.[document.querySelector("#chat")?.dataset.thread];
      const typing = document.querySelector("#typing");
      text && typing ? (typing.textContent = text) : refresh();
    });
  }
  const pause = Math.max(stream && offline.hidden ? 4000 : 2000, Math.min(10 * took, 15000));
  if (!document.hidden) timer = setTimeout(refresh, pause);
}

document.addEventListener("visibilitychange", () => (document.hidden ? listen() : refresh()));
localise(document);
listen();
