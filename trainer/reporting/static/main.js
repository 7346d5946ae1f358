// Show the view that the URL names, and show it again when it changes or a served run goes on.

const POLL_MS = 2000;
const TABS = { curves: showCurves, episodes: showEpisodes, prompts: showPrompts };
const tabLinks = [...document.querySelectorAll("nav a")];
let overview;
let showing = new AbortController();

function showError(error) {
  if (error.name === "AbortError") return;
  Object.assign(byId("error"), {
    textContent: `This view cannot be shown: ${error.message}`,
    hidden: false,
  });
}

// A URL may be edited by hand, or come from the report of other runs.
function currentScope() {
  const view = currentView();
  const run = overview.runs.find(({ id }) => id === view.run) ?? overview.runs[0];
  if (!tabLinks.some(({ dataset }) => dataset.tab === view.tab)) view.tab = tabLinks[0].dataset.tab;
  if (view.split !== "validation") view.split = "train";
  return { view: { ...view, run: run?.id ?? "" }, overview, run };
}

function showFrame(view) {
  for (const node of document.querySelectorAll("[data-tabs]"))
    node.hidden = !node.dataset.tabs.split(" ").includes(view.tab);
  for (const tab of tabLinks) {
    tab.href = urlWith({ tab: tab.dataset.tab, prompt: "" });
    tab.ariaCurrent = tab.dataset.tab === view.tab ? "page" : null;
  }
  setOptions(
    byId("run"),
    overview.runs.map(({ id, name }) => [id, name]),
    view.run,
  );
  byId("run-choice").hidden = overview.runs.length < 2;
  Object.assign(byId("unzoom"), { href: urlWith({ zoom: "" }), hidden: !view.zoom });
  byId("error").hidden = byId("tooltip").hidden = true;
  showControls(view);
}

async function show() {
  showing.abort();
  const { signal } = (showing = new AbortController());
  const scope = currentScope();
  document.body.ariaBusy = "true";
  showFrame(scope.view);
  await TABS[scope.view.tab]?.(scope, signal).catch(showError);
  if (signal.aborted) return;
  document.body.ariaBusy = "false";
  Object.assign(document.body.dataset, { drawn: "", shown: location.hash });
}

function replaceSection(node, html) {
  if (node.html === html) return;
  const wasOpen = [...node.querySelectorAll("details")].map(({ open }) => open);
  // The server has escaped all text in it, as it has in the page itself.
  node.innerHTML = node.html = html;
  node
    .querySelectorAll("details")
    .forEach((details, index) => (details.open = wasOpen[index] ?? details.open));
}

async function catchUp() {
  const { version, problem } = await request("status");
  // A view that is still being built would never finish if each new step began it again.
  if (version !== overview.version && document.body.ariaBusy !== "true") {
    for (const [id, html] of Object.entries(await request("sections")))
      replaceSection(byId(id), html);
    overview = await request("overview");
    forgetDroppedSteps(overview.runs, held?.step);
    await show();
  }
  return problem;
}

async function follow() {
  const problem = await catchUp().catch(
    () => "The server does not answer. If it was started again, open its new URL.",
  );
  Object.assign(byId("status"), {
    textContent: problem || "Following",
    className: problem ? "note below" : "note live",
  });
  setTimeout(follow, POLL_MS);
}

async function start() {
  setOptions(
    byId("smoothing"),
    SMOOTHING_STEPS.map((steps) => [steps, steps > 1 ? `${steps} steps` : "none"]),
  );
  connectControls();
  overview = await request("overview");
  addEventListener("hashchange", ({ oldURL }) => {
    const before = new URLSearchParams(new URL(oldURL).hash.slice(1));
    if (
      ["tab", "prompt"].some(
        (field) => (before.get(field) ?? DEFAULT_VIEW[field]) !== currentView()[field],
      )
    )
      scrollTo(0, 0);
    show();
  });
  show();
  if (IS_SERVED) follow();
}

start().catch(showError);
