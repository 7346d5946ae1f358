// Load the report's parts by key: from the file itself, or from the server that follows a run.

const IS_SERVED = "served" in document.body.dataset;
const SERVE_HINT = "To see them, use tandem report --serve.";
const REQUEST_TIMEOUT_MS = 60_000;
const embedded = new Map(
  [...document.querySelectorAll("script[data-part]")].map((node) => [
    JSON.stringify(JSON.parse(node.dataset.part)),
    node,
  ]),
);
const loaded = new Map();

async function request(...names) {
  const key = JSON.stringify(names);
  if (!IS_SERVED) return embedded.has(key) ? JSON.parse(embedded.get(key).textContent) : null;
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(`?${new URLSearchParams({ part: key })}`, { signal });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// A part is loaded again only if its version has changed, or if the last attempt has failed.
function load(version, ...names) {
  const key = JSON.stringify(names);
  if (!loaded.has(key) || loaded.get(key).version !== version) {
    const part = request(...names);
    part.catch(() => loaded.delete(key));
    loaded.set(key, { version, part });
  }
  return loaded.get(key).part;
}

// A live run thins out its sample as it goes, and the page would otherwise hold every step.
function forgetDroppedSteps(runs, shownStep) {
  for (const key of loaded.keys()) {
    const [kind, id, split, step] = JSON.parse(key);
    const isKept = runs.some((run) => run.id === id && run.sampled[split].includes(step));
    if (["outline", "details"].includes(kind) && !isKept && step !== shownStep) loaded.delete(key);
  }
}
