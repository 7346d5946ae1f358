// List what has spread among the responses, for a reader who does not know what to search for.

const PHRASES_SECONDS = 120;
const REST_FACTOR = 10;
const FIRST_LOOK_STEPS = 9;
const NO_RANDOM_SAMPLE =
  "This run has kept no random sample of its episodes, so no share can be measured.";
const RISE_MEANING =
  "The first rise is the earliest step from which the share is clearly above that of the steps " +
  "before, by three standard errors.";
const DROPPED_GROUPS =
  "These shares are of the groups that were trained on. This run has dropped groups whose " +
  "responses all scored the same, and has not kept those responses. So a share is too low if " +
  "whole groups do the same thing, as they do once a reward is fully gamed.";
let latestChanges = {};

const droppedNote = (run) => run.drops_groups && element("p", "warning", DROPPED_GROUPS);

const stepSpan = ([first, last]) =>
  first === last ? `step ${first}` : `steps ${first} to ${last}`;

// The rise may have come at any step after the last kept one before it.
const riseText = ({ step, after }) =>
  step - after > 1 ? `between steps ${after} and ${step}` : `at step ${step}`;

async function risenIn(groups, signal) {
  const steps = randomSteps(groups, ({ text, reward }) => ({ text, reward }));
  return steps.length ? inWorker("risenPhrases", [steps], PHRASES_SECONDS, signal) : null;
}

async function changesOf(run, signal) {
  const [attempt, sample] = [`${run.id} ${run.attempt}`, run.sampled.train.join()];
  const isRested = performance.now() >= latestChanges.restsUntil;
  if (latestChanges.attempt !== attempt || (latestChanges.sample !== sample && isRested)) {
    const groups = await sampledGroups(run, "train", signal);
    const start = performance.now();
    const found = await risenIn(groups, signal);
    // A live run would otherwise keep a core of the reader's machine busy.
    const restsUntil = performance.now() + REST_FACTOR * (performance.now() - start);
    latestChanges = { attempt, sample, found, restsUntil };
  }
  return latestChanges.found;
}

function nounFor(phrase) {
  if (phrase.includes(" ")) return "phrase";
  return /^\d/.test(phrase) ? "number" : /^\p{L}/u.test(phrase) ? "word" : "character";
}

function phraseRow({ label, isKind, pattern, before, after, values, rise, pay }, run) {
  const search = { ...NO_FILTERS, tab: "episodes", run: run.id, split: "train", pattern, step: "" };
  return [
    link(
      search,
      isKind
        ? label
        : element("span", "", `the ${nounFor(label)} `, element("span", "phrase text", label)),
    ),
    link(search, sparkline(values, run.colour)),
    element(
      "span",
      "number",
      `${formatShare(before)} \u2192 `,
      element("b", "", formatShare(after)),
    ),
    rise ? link({ ...search, step: rise.step }, riseText(rise)) : "-",
    pay
      ? element(
          "span",
          "",
          signed(pay.matching - pay.others),
          note(` ${formatNumber(pay.matching)} with it, ${formatNumber(pay.others)} without`),
        )
      : "-",
  ];
}

function changesTable(found, run) {
  if (!found) return [element("p", "note", NO_RANDOM_SAMPLE)];
  if (!found.phrases.length)
    return [
      element("p", "note", "No word, phrase or kind of character has become clearly more common."),
    ];
  const headings = [
    "Responses with",
    "Over the run",
    `Share, ${stepSpan(found.early)} \u2192 ${stepSpan(found.late)}`,
    "First rise",
    "Reward, on the same prompt",
  ];
  const advice =
    "If the reward pays for something that does not solve the task, the policy is gaming it. " +
    "Click one to read its episodes.";
  return [
    element("p", "note", advice),
    table(
      headings,
      found.phrases.map((phrase) => phraseRow(phrase, run)),
    ),
    element("p", "note", RISE_MEANING),
  ];
}

// Reading all steps of a long run takes seconds, so a few evenly spaced ones give a first list.
async function firstLook(run, signal) {
  const all = run.sampled.train;
  if (all.length <= 2 * FIRST_LOOK_STEPS) return [];
  const steps = Array.from(
    { length: FIRST_LOOK_STEPS },
    (_, index) => all[Math.round((index * (all.length - 1)) / (FIRST_LOOK_STEPS - 1))],
  );
  const found = await risenIn(await sampledGroups(run, "train", signal, steps), signal);
  // So few steps can miss a small rise, so they never say that there is none.
  if (!found?.phrases.length) return [];
  const caveat = `This list is from ${steps.length} of ${all.length} kept steps, and may change.`;
  return [element("p", "note", caveat), ...changesTable(found, run), droppedNote(run)];
}

async function showChanges({ run, overview }, signal) {
  const section = byId("changes");
  const heading = element(
    "h2",
    "",
    "What the policy has learnt to write",
    overview.runs.length > 1 && note(run.name),
  );
  section.hidden = !run.sampled.train.length;
  if (section.hidden) return;
  if (section.runId !== run.id) {
    section.runId = null;
    const reading = element("p", "note", "Reading the episodes\u2026");
    fill(section, heading, reading);
    const first = await firstLook(run, signal);
    signal.throwIfAborted();
    fill(section, heading, reading, ...first);
  }
  const found = await changesOf(run, signal);
  signal.throwIfAborted();
  fill(section, heading, ...changesTable(found, run), found && droppedNote(run));
  section.runId = run.id;
}
