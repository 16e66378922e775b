// @ts-check
// Every page works without this. It keeps them fresh, searches as you type, and adds keys and a choice of theme.

const THEMES = ["system", "light", "dark"];
const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 5000;
const LATE_MS = 5000;
const TYPING_PAUSE_MS = 150;
const ANSWER_TIME_MS = 30000;

let theme = localStorage.getItem("theme") ?? "system";
let timer = 0;
let latestRequest = 0;
let lastKey = "";
let shownAddress = location.href;

function showTheme() {
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme")?.replaceChildren(`Theme: ${theme}`);
}

/**
 * A form's `id` property is hidden by a field of that name.
 * @param {Node} node
 */
function idOf(node) {
  return node instanceof Element ? node.getAttribute("id") : null;
}

/**
 * Makes `shown` look like `fresh`, and keeps what the reader has focused, selected, typed or folded.
 * @param {ChildNode} shown
 * @param {ChildNode} fresh
 * @param {boolean} keepsPlaces False for the answer to a new search.
 */
function morph(shown, fresh, keepsPlaces) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element && fresh instanceof Element) || shown.tagName !== fresh.tagName) {
    shown.replaceWith(fresh);
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "aria-busy") continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  morphChildren(shown, fresh, keepsPlaces);
}

/**
 * Children are paired by their ids, so a button never comes to mean another machine.
 * @param {Element} shown
 * @param {Element} fresh
 * @param {boolean} keepsPlaces
 */
function morphChildren(shown, fresh, keepsPlaces) {
  const wantedIds = new Set([...fresh.childNodes].map(idOf));
  /** @type {ChildNode[]} */
  const unpaired = [];
  for (const child of [...shown.childNodes]) {
    if (idOf(child) === null || wantedIds.has(idOf(child))) unpaired.push(child);
    // It stays, greyed out, so that the next one's buttons do not slide under the pointer.
    else if (keepsPlaces && child instanceof Element && child.hasAttribute("data-keeps-place")) child.setAttribute("inert", "");
    else child.remove();
  }
  for (const child of [...fresh.childNodes]) {
    const index = unpaired.findIndex((old) => idOf(old) === idOf(child));
    if (index < 0) {
      shown.insertBefore(child, unpaired[0] ?? null);
      continue;
    }
    const [old] = unpaired.splice(index, 1);
    // Moving an element takes its focus, so only one that is out of order is moved.
    if (index > 0) shown.insertBefore(old, unpaired[0]);
    morph(old, child, keepsPlaces);
  }
  for (const surplus of unpaired) surplus.remove();
}

/** @param {boolean} isStale */
function showStale(isStale) {
  document.getElementById("stale")?.toggleAttribute("hidden", !isStale);
}

/** @param {number} pause */
function refreshAfter(pause) {
  clearTimeout(timer);
  timer = window.setTimeout(refresh, pause);
}

async function refresh() {
  const [request, started, address] = [++latestRequest, performance.now(), location.href];
  const whenLate = window.setTimeout(() => request === latestRequest && showStale(true), LATE_MS);
  let isFresh = false;
  try {
    const answer = await fetch(address, { signal: AbortSignal.timeout(ANSWER_TIME_MS) });
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    if (request !== latestRequest) return;
    if (answer.redirected || answer.status === 404) return location.reload();
    for (const region of document.querySelectorAll("[data-live], [data-searched], #navigation")) {
      const fresh = page.getElementById(region.id);
      if (answer.ok && fresh) morph(region, fresh, address === shownAddress);
    }
    isFresh = answer.ok;
    if (isFresh) shownAddress = address;
  } catch {
    if (request !== latestRequest) return;
  } finally {
    clearTimeout(whenLate);
  }
  showStale(!isFresh);
  // A page that is costly to make is asked for less often.
  const pause = (performance.now() - started) * 5;
  keepFresh(Math.min(Math.max(pause, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS));
}

/** @param {number} pause */
function keepFresh(pause) {
  if (!document.hidden && document.querySelector("[data-live]")) refreshAfter(pause);
}

/** @param {number} step */
function moveAmongRows(step) {
  const stops = [...document.querySelectorAll("input[type=search], tbody a.name, summary")];
  const next = stops[stops.indexOf(document.activeElement ?? document.body) + step];
  if (next instanceof HTMLElement) next.focus();
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || !(target instanceof HTMLElement)) return;
  const isTyping = target.matches("input, textarea");
  const section = lastKey === "g" ? document.querySelector(`nav [data-key="${CSS.escape(key)}"]`) : null;
  const search = document.querySelector("input[type=search]");
  lastKey = isTyping ? "" : key;
  if (key.match(/^Arrow(Up|Down)$/) && target.matches("input[type=search], a.name, summary")) {
    moveAmongRows(key === "ArrowDown" ? 1 : -1);
  } else if (!isTyping && section instanceof HTMLElement) {
    section.click();
  } else if (!isTyping && key === "/" && search instanceof HTMLInputElement) {
    search.select();
    search.focus();
  } else {
    return;
  }
  event.preventDefault();
});

document.addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || target.type !== "search") return;
  const url = new URL(location.href);
  url.searchParams.set("q", target.value);
  for (const position of ["page", "before"]) url.searchParams.delete(position);
  history.replaceState(null, "", url);
  refreshAfter(TYPING_PAUSE_MS);
});

// A plan is put away while the Target field names other machines. The server would refuse to apply it.
document.addEventListener("input", ({ target: field }) => {
  if (!(field instanceof HTMLInputElement) || field.id !== "target") return;
  const isEdited = field.value.trim() !== field.defaultValue.trim();
  document.getElementById("shown-plan")?.toggleAttribute("hidden", isEdited);
  document.getElementById("other-target")?.toggleAttribute("hidden", !isEdited);
});

// The second half of a double click may land on the next page, where another button is.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target instanceof HTMLButtonElement) event.preventDefault();
});

// A second click must not start a second job.
document.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
  if (form.ariaBusy) event.preventDefault();
  form.ariaBusy = "true";
  if (submitter?.dataset.busy) submitter.textContent = submitter.dataset.busy;
});

document.addEventListener("visibilitychange", () => keepFresh(0));

window.addEventListener("pageshow", () => {
  for (const form of document.forms) form.ariaBusy = null;
  keepFresh(SHORTEST_PAUSE_MS);
});

document.addEventListener("DOMContentLoaded", () => {
  // Back and Reload cannot repeat the form that this page answers, so they get the page that had the form.
  const address = document.querySelector("[data-address]")?.getAttribute("data-address");
  if (address) history.replaceState(null, "", address);
  showTheme();
  document.getElementById("theme")?.addEventListener("click", () => {
    theme = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length];
    localStorage.setItem("theme", theme);
    showTheme();
  });
});

showTheme();
