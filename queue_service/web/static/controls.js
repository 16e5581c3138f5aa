// Makes a double click one click, and gives the keyboard its shortcuts.

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PX = 24; // two taps of a finger are this far apart
const PATIENCE_MS = 10_000; // after this, the visitor may have stopped the request
const LAST_PRESS = "queue-service last press"; // it must outlive the page that was pressed

function refuse(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

const remember = (press) => sessionStorage.setItem(LAST_PRESS, JSON.stringify({ ...press, at: Date.now() }));
const isRecent = (moment) => Math.abs(Date.now() - moment) < DOUBLE_CLICK_MS;

// The second half of a double click may land on the next page, on whatever button is there.
// A second Enter lands on the button that the next page has focused.
addEventListener("click", (event) => {
  const [button, clicks] = [event.target.closest("button"), event.detail];
  const last = JSON.parse(sessionStorage.getItem(LAST_PRESS)) ?? {};
  const [x, y] = [event.screenX, event.screenY];
  const isRepeat = isRecent(last.at) && (clicks ? Math.hypot(x - last.x, y - last.y) < DOUBLE_CLICK_PX : button?.autofocus);
  if (button && (isRepeat || clicks > 1 || (clicks && isRecent(button.movedAt)))) refuse(event);
  else if (clicks && event.target.closest("button, a")) remember({ x, y });
}, true);

// While one change is on its way, the page sends no other.
let sentAt = 0;
addEventListener("pageshow", () => (sentAt = 0));
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (Date.now() - sentAt < PATIENCE_MS) refuse(event);
  else sentAt = Date.now();
});

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" || key === " ") {
    if (event.repeat && target.matches("button, input[type=checkbox]")) refuse(event);
    else if (key === "Enter" && target.matches("[type=search]")) remember({});
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const search = document.getElementById("search");
  if (key === "/" && search && !target.matches("input:not([type=checkbox]), select")) {
    refuse(event);
    search.focus();
    search.select();
  }
  if (key === "Escape") target.closest("form")?.querySelector(".select-all")?.focus();
});

addEventListener("change", ({ target }) => {
  const all = target.form?.querySelector(".select-all");
  if (!all) return;
  const boxes = [...target.form.querySelectorAll("tbody [type=checkbox]")];
  if (target === all) for (const box of boxes) box.checked = all.checked;
  all.checked = boxes.every((box) => box.checked);
  all.indeterminate = !all.checked && boxes.some((box) => box.checked);
});
