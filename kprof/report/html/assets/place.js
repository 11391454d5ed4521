// Keeping the reader's place in the URL's fragment, so that a link, a reload and Back all return to it.
//
// The fragment is "#SECTION?KEY=VALUE&...", where SECTION is the id of an element. Each part of the
// page that has a state, such as a zoom or a search, uses these three functions:
//   keepInUrl(key, save, restore)   once, to have that state kept
//   jumpTo(id, change)              to lead the reader somewhere else, in a way that Back undoes
//   onEscape(clear)                 once, to have Escape clear its selection or highlight
// A link to "#id" is a jump too. The exact scroll position is in the history entry, not in the URL.

const SAVE_DELAY_MS = 350; // browsers limit how often a page may change its URL

const keptStates = new Map(); // {save, restore, isPreference}, by key
const focusedBeforeJumps = []; // elements, which a history entry refers to by index
let currentSection = "";
let saveTimer = 0;

/**
 * Keep a state in the URL. `save()` returns it as text, or "" if it is as the page opens.
 * `restore(text)` must accept any text, since a URL can be edited or come from another report.
 * A preference, such as the theme, is restored when the page loads, but not by Back.
 */
function keepInUrl(key, save, restore, { isPreference = false } = {}) {
  keptStates.set(key, { save, restore, isPreference });
}

/** Add a history entry, call `change`, and scroll to the element `id`. `change` may move the focus. */
function jumpTo(id, change) {
  const focused = document.activeElement;
  savePlace(focusedBeforeJumps.push(focused) - 1);
  history.pushState(null, "");
  change?.();
  currentSection = id;
  byId(id).scrollIntoView();
  if (document.activeElement === focused || document.activeElement === document.body) focusOn(byId(id));
  savePlace();
}

/** Call `clear` whenever Escape is pressed, wherever the focus is. */
function onEscape(clear) {
  addEventListener("keydown", ({ key }) => key === "Escape" && clear());
}

/** Move the focus to any element, so that Tab continues from there. */
function focusOn(element) {
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

function isOnScreen(element) {
  const { top, bottom, height } = element.getBoundingClientRect();
  return height > 0 && top < innerHeight && bottom > document.querySelector("nav").offsetHeight + 16;
}

/** How far down the page an element starts, or 0 if there is none. That changes as the tables above it do. */
const topOf = (id) => (byId(id) ? byId(id).getBoundingClientRect().top + scrollY : 0);

/** Write the present place into the current history entry. */
function savePlace(focusIndex = history.state?.focusIndex) {
  clearTimeout(saveTimer);
  if (!byId(currentSection) || !isOnScreen(byId(currentSection))) {
    currentSection = (scrollY && [...document.querySelectorAll("main section")].find(isOnScreen)?.id) || "";
  }
  const states = [...keptStates].map(([key, { save }]) => [key, save()]).filter(([, text]) => text);
  const url = new URL(location);
  url.hash = currentSection + (states.length ? `?${new URLSearchParams(states)}` : "");
  history.replaceState({ scrollInSection: scrollY - topOf(currentSection), focusIndex }, "", url);
}

/** Go to the place that the URL and the history entry describe. */
function restorePlace(isLoading) {
  clearTimeout(saveTimer);
  const [, section, query] = location.hash.match(/^#?([^?]*)(.*)$/);
  const texts = new URLSearchParams(query);
  for (const [key, { save, restore, isPreference }] of keptStates) {
    const text = texts.get(key) ?? "";
    if (text !== save() && (isLoading || !isPreference)) restore(text);
  }
  currentSection = section;
  if (history.state) scrollTo(0, topOf(section) + history.state.scrollInSection);
  else if (byId(section)) byId(section).scrollIntoView();
  focusedBeforeJumps[history.state?.focusIndex]?.focus({ preventScroll: true });
  savePlace();
}

/** Go to the place in the URL, and keep it up to date from now on. Call this when the page is complete. */
function startKeepingPlace() {
  history.scrollRestoration = "manual";
  restorePlace(true);
  addEventListener("popstate", () => restorePlace(false));
  function saveSoon() {
    clearTimeout(saveTimer);
    saveTimer = setTimeout(savePlace, SAVE_DELAY_MS);
  }
  for (const type of ["scroll", "wheel", "pointerup", "keydown", "input"]) {
    addEventListener(type, saveSoon, { capture: true, passive: true });
  }
  addEventListener("click", (event) => {
    const id = event.target.closest?.('a[href^="#"]')?.hash.slice(1);
    const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey;
    if (event.defaultPrevented || opensElsewhere || !id || !byId(id)) return saveSoon();
    event.preventDefault();
    jumpTo(id);
  });
}
