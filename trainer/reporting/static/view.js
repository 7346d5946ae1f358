// The view is what the reader has chosen to see. It is kept in the URL, and nowhere else.

const NO_FILTERS = { environment: "", low: "", high: "", failure: "", pattern: "", within: "" };
const DEFAULT_VIEW = {
  ...{ tab: "curves", smoothing: "1", axis: "steps", zoom: "", metrics: "" },
  ...{ run: "", split: "train", step: "", prompt: "", tokens: "" },
  ...NO_FILTERS,
};

function currentView() {
  return { ...DEFAULT_VIEW, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

function urlWith(changes) {
  const entries = Object.entries({ ...currentView(), ...changes });
  const chosen = entries.filter(([name, value]) => String(value) !== DEFAULT_VIEW[name]);
  return `#${new URLSearchParams(chosen)}`;
}

// Typing and dragging replace the history's last entry, so that the back button skips them.
function go(changes, { replace = false } = {}) {
  if (replace) location.replace(urlWith(changes));
  else location.assign(urlWith(changes));
}

function link(changes, ...children) {
  return Object.assign(element("a", "", ...children), { href: urlWith(changes) });
}

const listIn = (text) => text.split("\n").filter(Boolean);

// A control with `data-view` sets that field of the view, and shows it.
function connectControls() {
  for (const control of document.querySelectorAll("[data-view]")) {
    const field = control.dataset.view;
    const value = () =>
      control.type === "checkbox" ? (control.checked ? "1" : "") : control.value;
    const cleared = control.dataset.clears ? { [control.dataset.clears]: "" } : {};
    const isGradual = ["search", "number", "range"].includes(control.type);
    control.addEventListener("input", () => {
      go({ [field]: value(), ...cleared }, { replace: isGradual && Boolean(control.isChanging) });
      control.isChanging = true;
    });
    control.addEventListener("blur", () => (control.isChanging = false));
  }
}

function showControls(view) {
  for (const control of document.querySelectorAll("[data-view]")) {
    const value = view[control.dataset.view];
    if (control.type === "checkbox") control.checked = Boolean(value);
    // Setting a number's field would drop a half-typed "-" or "0.".
    else if (control.value !== value) control.value = value;
  }
}
