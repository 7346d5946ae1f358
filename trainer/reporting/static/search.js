// Filter episodes. A pattern runs only in a worker, which is ended if it takes too long.

const PATTERN_SECONDS = 3;
const CHARACTERS_A_SECOND = 10_000_000;
const WORKER_URL = URL.createObjectURL(
  new Blob([byId("worker").textContent], { type: "text/javascript" }),
);

class SearchError extends Error {}

// Aborting `signal` ends the job, as the next key that the reader types does.
function inWorker(job, inputs, seconds, signal) {
  signal.throwIfAborted();
  const worker = new Worker(WORKER_URL);
  const finished = new AbortController();
  let timer;
  return new Promise((resolve, reject) => {
    const tooSlow =
      `The search was stopped after ${Math.round(seconds)} s. ` +
      "Simplify the pattern: nested repeats such as (a+)+ can run for ever.";
    timer = setTimeout(() => reject(new SearchError(tooSlow)), seconds * 1000);
    signal.addEventListener("abort", () => reject(signal.reason), { signal: finished.signal });
    worker.onerror = (event) => reject(new Error(event.message));
    worker.onmessage = ({ data }) =>
      data.problem
        ? reject(new SearchError(`${data.problem}. To search for a sign itself, put \\ before it.`))
        : resolve(data.result);
    worker.postMessage([job, ...inputs]);
  }).finally(() => {
    clearTimeout(timer);
    finished.abort();
    worker.terminate();
  });
}

function searched(job, pattern, texts, signal) {
  const seconds = PATTERN_SECONDS + sum(texts.map((text) => text.length)) / CHARACTERS_A_SECOND;
  return inWorker(job, [pattern, texts], seconds, signal);
}

const environmentOf = (group) => group.environment || group.data_source || "";
const isRandom = (group) => group.kept.includes("random");
const hasCondition = (view) => ["low", "high", "failure", "pattern"].some((field) => view[field]);

async function groupsAt(run, split, step) {
  return (await load(run.attempt, "outline", run.id, split, step)) ?? [];
}

// The steps are loaded one by one, so that what the reader clicks meanwhile does not wait for all.
async function sampledGroups(run, split, signal, steps = run.sampled[split]) {
  const groups = [];
  for (const step of steps) {
    groups.push(...(await groupsAt(run, split, step)));
    signal.throwIfAborted();
  }
  return groups;
}

// Returns the randomly kept groups by step, with each episode as `convert` gives it.
function randomSteps(groups, convert) {
  return [...Map.groupBy(groups.filter(isRandom), (group) => group.step)].map(([step, own]) => ({
    step,
    groups: own.map((group) => group.episodes.map(convert)),
  }));
}

function hasFailure(episode, wanted) {
  const hasFailed = Boolean(episode.failure || episode.failure_kind);
  return (
    { "": true, any: hasFailed, none: !hasFailed, cut: episode.was_cut }[wanted] ??
    episode.failure_kind === wanted
  );
}

function hasReward({ reward }, { low, high }) {
  if (reward === null) return !low && !high;
  return (!low || reward >= Number(low)) && (!high || reward <= Number(high));
}

function textWithin(within, group, episode) {
  if (within === "prompt") return group.prompt;
  if (within === "fields")
    return [episode.failure ?? "", ...Object.values(episode.fields).map(formatNumber)].join("\n");
  return episode.text;
}

// Returns the set of the episodes that pass all of the view's filters.
async function matchingEpisodes(groups, view, signal) {
  const passing = groups
    .filter((group) => !view.environment || environmentOf(group) === view.environment)
    .flatMap((group) => group.episodes.map((episode) => [group, episode]))
    .filter(([, episode]) => hasFailure(episode, view.failure) && hasReward(episode, view));
  const texts = passing.map((pair) => textWithin(view.within, ...pair));
  const hits = view.pattern
    ? await searched("matches", view.pattern, texts, signal)
    : texts.map(() => true);
  return new Set(passing.filter((_, index) => hits[index]).map(([, episode]) => episode));
}

// Marks the pattern in those elements below `root` that show the searched text.
async function highlight(root, view, signal) {
  const nodes = [...root.querySelectorAll(`.in-${CSS.escape(view.within || "response")}`)];
  if (!view.pattern || !nodes.length) return;
  const texts = nodes.map((node) => node.textContent);
  for (const [index, spans] of (await searched("spans", view.pattern, texts, signal)).entries()) {
    const cuts = [0, ...spans.flat(), Infinity];
    const pieces = cuts.slice(1).map((end, place) => texts[index].slice(cuts[place], end));
    fill(
      nodes[index],
      ...pieces.map((piece, place) => (place % 2 ? element("mark", "", piece) : piece)),
    );
  }
}
