/* global document, location, fetch, setTimeout, AbortSignal, DOMParser */
// Keeps the page current. The server renders all of it, so this only swaps in the new copy.
"use strict";

const INTERVAL_MS = 5000;
// This is longer than a frontend takes to report that it has no majority.
const TIMEOUT_MS = 20000;

async function refresh() {
  // location.href may contain a password, and fetch refuses such an address.
  const address = location.origin + location.pathname;
  const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const scrolled = [...document.querySelectorAll("section")].map((it) => [it.id, it.scrollLeft]);
  for (const id of ["content", "viewer"]) {
    document.getElementById(id).replaceChildren(...page.getElementById(id).childNodes);
  }
  for (const [id, left] of scrolled) {
    document.getElementById(id)?.scrollTo({ left });
  }
  return response.status;
}

async function tick() {
  // Skip the refresh while the page is hidden, or if it would clear the reader's selection.
  if (!document.hidden && document.getSelection().isCollapsed) {
    const status = await refresh().catch(() => null);
    document.getElementById("offline").hidden = status !== null;
    // Stop refreshing, because each further attempt would ask for a password again.
    if (status === 401) {
      return;
    }
  }
  setTimeout(tick, INTERVAL_MS);
}

if (document.body.dataset.refreshes === "true") {
  setTimeout(tick, INTERVAL_MS);
}
