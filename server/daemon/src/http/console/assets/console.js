// @ts-check
// Every page works without this. It keeps them fresh, searches as you type, and adds keys and a choice of theme.

const THEMES = ["system", "light", "dark"];
const SHORTEST_PAUSE_MS = 1000;
const TYPING_PAUSE_MS = 150;
const ANSWER_TIME_MS = 30000;

let theme = localStorage.getItem("theme") ?? "system";
let timer = 0;
let latestRequest = 0;
let lastKey = "";

function showTheme() {
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme")?.replaceChildren(`Theme: ${theme}`);
}

/**
 * Makes `shown` look like `fresh`, and keeps what the reader has focused, selected, typed or folded.
 * An element with another id is replaced, so a button never comes to mean another machine.
 * @param {ChildNode} shown
 * @param {ChildNode} fresh
 */
function morph(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element && fresh instanceof Element) || shown.tagName !== fresh.tagName || shown.id !== fresh.id) {
    shown.replaceWith(fresh);
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open") continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const [had, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  for (const [index, child] of wanted.entries()) {
    if (had[index]) morph(had[index], child);
    else shown.append(child);
  }
  for (const surplus of had.slice(wanted.length)) surplus.remove();
}

/** @param {number} pause */
function refreshAfter(pause) {
  clearTimeout(timer);
  timer = window.setTimeout(refresh, pause);
}

async function refresh() {
  const [request, started] = [++latestRequest, performance.now()];
  let isFresh = false;
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(ANSWER_TIME_MS) });
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    if (request !== latestRequest) return;
    if (answer.redirected || answer.status === 404) return location.reload();
    for (const region of document.querySelectorAll("[data-live], [data-searched], #navigation")) {
      const fresh = page.getElementById(region.id);
      if (answer.ok && fresh) morph(region, fresh);
    }
    isFresh = answer.ok;
  } catch {
    if (request !== latestRequest) return;
  }
  document.getElementById("stale")?.toggleAttribute("hidden", isFresh);
  // A page that is costly to make is asked for less often.
  keepFresh(Math.max(SHORTEST_PAUSE_MS, (performance.now() - started) * 5));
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
  showTheme();
  document.getElementById("theme")?.addEventListener("click", () => {
    theme = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length];
    localStorage.setItem("theme", theme);
    showTheme();
  });
});

showTheme();
