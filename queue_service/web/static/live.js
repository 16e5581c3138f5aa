// Keeps a page current, by fetching it again and patching it in.

const REFRESH_MS = 5000;

const main = document.querySelector("main");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// A control that would now act on something else is replaced, so that it cannot keep the focus.
const identity = (node) =>
  [node.nodeName, ...["id", "data-key", "action"].map((name) => node.getAttribute?.(name))].join();

// Changes only what differs, which keeps the focus, the scroll position and open details.
export function patch(old, fresh) {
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
    if (kept && kept.nodeName !== "NOSCRIPT") patch(kept, child);
    const there = old.childNodes[place] ?? null;
    if (there !== (kept ?? child)) old.insertBefore(kept ?? child, there);
  });
}

// Returns the page's new content, or null if that cannot be had now.
async function load() {
  let fresh = null;
  try {
    const response = await fetch(location.href, { redirect: "manual" });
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
  const wanted = () =>
    toggle.checked && !document.hidden && !main.querySelector(":checked") && !`${getSelection()}`;
  while (true) {
    await sleep(REFRESH_MS);
    const fresh = wanted() && (await load());
    if (fresh && wanted()) patch(main, fresh);
  }
}

const toggle = document.getElementById("live");
if (toggle) refresh(toggle);
