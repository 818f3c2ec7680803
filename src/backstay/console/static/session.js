// Calls to the server, with the token that this tab signed in with.
//
// It is not in a cookie, which a browser would send to every port of the host. Storage belongs to
// one origin. A tab keeps its own token, and a new tab takes the one that was given last.

export const root = document.documentElement.dataset.root;
const key = `backstay.token\n${root}`;

// Signing out changes this. A tab that was asleep meanwhile then no longer finds its token.
const signOuts = `backstay.signed-out\n${root}`;
const ownKey = () => `${key}${localStorage.getItem(signOuts) ?? ""}`;

export const knownTokens = () => [sessionStorage.getItem(ownKey()), localStorage.getItem(key)];

export function keepToken(token, { isNew }) {
  sessionStorage.setItem(ownKey(), token);
  if (isNew) localStorage.setItem(key, token);
}

export function signOut() {
  const latest = localStorage.getItem(key);
  localStorage.removeItem(key);
  localStorage.setItem(signOuts, `\n${Date.now()}`);
  forget(latest);
}

/** Drop this tab's tokens, and have the server revoke them. */
async function forget(...others) {
  const names = Object.keys(sessionStorage).filter((name) => name.startsWith(key));
  const tokens = new Set([...names.map((name) => sessionStorage.getItem(name)), ...others].filter(Boolean));
  for (const name of names) sessionStorage.removeItem(name);
  const revoke = (token) => call(`${root}/api/token`, { token, method: "DELETE", keepalive: true });
  await Promise.allSettled([...tokens].map(revoke));
  location.reload();
}

addEventListener("storage", (event) => event.key === signOuts && forget());

/** In an application that has its own authentication there is no token. */
export function call(address, { token = sessionStorage.getItem(ownKey()), headers, ...options } = {}) {
  return fetch(address, { ...options, headers: { ...headers, ...(token && { "Backstay-Token": token }) } });
}

/** A page, by default this one. `next` is null if the answer is no page. */
export async function fetchPage({ address = location.href, ...options } = {}) {
  const response = await call(address, { ...options, headers: { Accept: "text/html" } });
  const isPage = response.headers.get("Content-Type")?.startsWith("text/html");
  return { response, next: isPage ? new DOMParser().parseFromString(await response.text(), "text/html") : null };
}

/** An address that an image or a download can use, though neither can send the token. */
export async function localCopy(address) {
  const response = await call(address);
  if (!response.ok) throw new Error(`The server answered with status ${response.status}.`);
  return URL.createObjectURL(await response.blob());
}
