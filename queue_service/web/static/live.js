// Keeps a page current, by fetching it again and patching it in.

const REFRESH_MS = 5000;
const TIMEOUT_MS = 8000; // a server that takes longer has hung

const main = document.querySelector("main");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// A control that would now act on something else is replaced, so that it cannot keep the focus.
const IDENTIFYING = ["id", "data-key", "action", "formaction"];
const identity = (node) => [node.nodeName, ...IDENTIFYING.map((name) => node.getAttribute?.(name))].join();

// Changes only what differs, which keeps the focus, the scroll position and open details.
function merge(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const spare = new Map([...old.childNodes].map((child) => [identity(child), []]));
  for (const child of old.childNodes) spare.get(identity(child)).push(child);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(identity(child))?.shift(), child]);
  for (const gone of [...spare.values()].flat()) gone.remove();
  pairs.forEach(([kept, child], place) => {
    // Parsed without scripting, a noscript has live children.
    if (kept && kept.nodeName !== "NOSCRIPT") merge(kept, child);
    const there = old.childNodes[place] ?? null;
    if (there !== (kept ?? child)) old.insertBefore(kept ?? child, there);
  });
}

// A click that was on its way to another button must not press one that has just come or moved.
// This notes when that happened, for controls.js.
export function patch(old, fresh) {
  const buttons = () => [...old.querySelectorAll("button")];
  const top = (button) => button.getBoundingClientRect().top;
  const before = new Map(buttons().map((button) => [button, top(button)]));
  const focused = document.activeElement;
  merge(old, fresh);
  focused?.focus({ preventScroll: true }); // it loses the focus if its row changes places
  for (const button of buttons()) {
    if (!(Math.abs(before.get(button) - top(button)) < 10)) button.movedAt = Date.now();
  }
}

let pointer = null;
addEventListener("pointermove", (event) => (pointer = event.pointerType === "touch" ? null : event));
document.documentElement.addEventListener("pointerleave", () => (pointer = null));

// What a click in a list would do now. The selection of a button for "all" shows in its text.
function underPointer() {
  const element = pointer && document.elementFromPoint(pointer.clientX, pointer.clientY);
  const control = element?.closest(":is(table, .bulk) :is(button, input)");
  const keys = [];
  for (let node = control; node; node = node.parentElement) keys.push(node.dataset.key);
  return control ? [identity(control), control.textContent, ...keys].join() : null;
}

// Returns false, and undoes the patch, if it took away the control at which the visitor points.
function patchUnlessPointedAt(fresh) {
  const target = underPointer();
  const saved = target && main.cloneNode(true);
  patch(main, fresh);
  if (!target || target === underPointer()) return true;
  patch(main, saved);
  for (const button of main.querySelectorAll("button")) delete button.movedAt;
  return false;
}

// Returns the page's new content, or null if that cannot be had now.
async function load() {
  let fresh = null;
  try {
    const options = { redirect: "manual", signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(main.dataset.address ?? location.href, options);
    if (response.ok) {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      fresh = page.querySelector("main");
    } else if (response.status < 500) {
      location.reload(); // signed out, moved or gone: let the server say so
    }
  } catch {
    // The banner says so, and the caller tries again.
  }
  document.getElementById("offline").hidden = Boolean(fresh);
  return fresh;
}

async function refresh(toggle) {
  toggle.parentElement.hidden = false;
  toggle.checked = !sessionStorage.getItem("queue-service still");
  toggle.onchange = () => sessionStorage.setItem("queue-service still", toggle.checked ? "" : "1");
  const isSelecting = () => main.querySelector("input:checked") || `${getSelection()}`;
  while (true) {
    await sleep(REFRESH_MS);
    const fresh = toggle.checked && !document.hidden && (await load());
    const isHeld = fresh && toggle.checked && (isSelecting() || !patchUnlessPointedAt(fresh));
    document.getElementById("held").hidden = !isHeld;
  }
}

const toggle = document.getElementById("live");
if (toggle) refresh(toggle);
