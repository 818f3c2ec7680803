// A browser navigates without the token, and gets the sign-in page. This puts the real one in its place.

import { fetchPage, keepToken, knownTokens } from "./session.js";

const main = document.querySelector("main");
const field = main.querySelector("input");
const problem = main.querySelector(".problem");

async function enter(token, isNew) {
  // A header holds only ASCII, and so does a token.
  const answer = /^[!-~]+$/.test(token) ? await fetchPage({ token }).catch(() => ({})) : null;
  if (!answer || answer.response?.status === 401) return refuse("That token is unknown, revoked or expired.");
  if (!answer.next) return refuse("The server did not answer with a page. Reload to try again.");
  keepToken(token, { isNew });
  const scrolled = history.state?.scrolled ?? 0;
  history.replaceState({ scrolled }, "", answer.response.url + location.hash);
  document.title = answer.next.title;
  answer.next.body.style.visibility = "hidden"; // until its forms and keys work
  document.body.replaceWith(answer.next.body);
  if (document.querySelector("#rail")) await import("./console.js");
  document.body.style.visibility = "";
  const linked = !scrolled && document.getElementById(location.hash.slice(1));
  linked ? linked.scrollIntoView() : scrollTo(0, scrolled);
  addEventListener("scrollend", () => history.replaceState({ scrolled: scrollY }, ""));
  document.querySelector("[autofocus]")?.focus({ preventScroll: true });
  return true;
}

function refuse(reason) {
  problem.textContent = reason;
  problem.hidden = false;
  return false;
}

async function begin() {
  const address = new URL(location);
  const linked = address.searchParams.get("token");
  address.searchParams.delete("token");
  history.replaceState(history.state, "", address);
  // A link that fails must not open the page as somebody else.
  for (const token of new Set(linked ? [linked] : knownTokens())) {
    if (token && (await enter(token, Boolean(linked)))) return;
  }
  document.title = "Sign in · Backstay";
  main.hidden = false;
  field.type = "password"; // only now, or a password manager would stir on every page
  field.focus();
}

main.addEventListener("submit", (event) => {
  event.preventDefault();
  enter(field.value.match(/token=([^&#\s]+)/)?.[1] ?? field.value.trim(), true); // or a whole link
});
begin();
