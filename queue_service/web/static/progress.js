// Advances a batch and keeps its page current. Each POST does about a second of the work.

import { patch } from "./live.js";

// A POST returns at once while a runner holds the batch.
const SHORTEST_STEP_MS = 500;
// We stop waiting for a long step, which goes on in the server, and ask how far it is.
const LONGEST_STEP_MS = 3000;
const LONGEST_LOOK_MS = 8000;
const POLL_MS = 2000;
const SLOW_MS = 8000;

const main = document.querySelector("main");
const find = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Returns whether the page was updated.
async function update(timeout, options) {
  try {
    const signal = AbortSignal.timeout(timeout);
    const response = await fetch(location.href, { ...options, signal, redirect: "manual" });
    if (response.ok) {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      patch(main, page.querySelector("main"));
      return true;
    }
    // The visitor is signed out, or the page has moved or gone. The server will say which.
    if (!options && response.status < 500) location.reload();
  } catch {
    // The caller shows the banner, and tries again.
  }
  return false;
}

// After a POST that failed, a GET also brings a form that is valid again.
async function advance(form) {
  const step = form && { method: "POST", body: new URLSearchParams(new FormData(form)) };
  return (step && (await update(LONGEST_STEP_MS, step))) || update(LONGEST_LOOK_MS);
}

let position, movedAt;
function hasStalled() {
  const latest = ["meter", "text", "message"].map((id) => find(id)?.textContent).join();
  if (latest !== position) [position, movedAt] = [latest, Date.now()];
  return Date.now() - movedAt > SLOW_MS;
}

// A batch that has failed or was cancelled is still watched, because it may be resumed.
while (find("meter") && find("meter").dataset.state !== "succeeded") {
  const form = find("step");
  const pace = sleep(form ? SHORTEST_STEP_MS : POLL_MS);
  if (form || !document.hidden) {
    const isCurrent = await advance(form);
    find("offline").hidden = isCurrent;
    if (find("slow")) find("slow").hidden = !(hasStalled() && isCurrent);
    if (!isCurrent) await sleep(POLL_MS);
  }
  if (find("onward")) location.replace(find("onward").href);
  await pace;
}
