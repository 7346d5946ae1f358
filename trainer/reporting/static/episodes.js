// The tab of episodes: the share that matches the filters, and the groups of one step or of all.

// The step that is being read stays until the view changes, even if a live run goes on or drops it.
let held = null;
addEventListener("hashchange", () => (held = null));

const isFiltered = (view) => hasCondition(view) || Boolean(view.environment);

function stepChartOptions({ view, overview, run }, step, rise) {
  const options = chartOptions(view, overview);
  const mark = (at, label, kind) => ({
    place: options.axis.place({ runs: [run.name] }, at),
    label,
    kind,
  });
  const marks = present([
    rise && mark(rise.step, `first rises ${riseText(rise)}`, "rise"),
    step !== null && mark(step, `step ${step}`, "chosen"),
  ]);
  return { ...options, height: 170, marks, onPick: (_, picked) => go({ step: picked }) };
}

// Without a filter, the run's main curve is there to choose a step on.
function mainCurve(scope, step) {
  const chart = scope.overview.curves.find(
    (one) => Boolean(one.is_validation) === (scope.view.split === "validation"),
  );
  const lines = chart?.lines.filter((line) => line.runs.includes(scope.run.name));
  return lines?.length > 0 && chartFigure({ ...chart, lines }, stepChartOptions(scope, step));
}

function shareSentences({ rise, pay }, view) {
  const pays = pay && hasCondition(view) && !view.low && !view.high;
  return element(
    "p",
    "finding",
    ...(rise
      ? ["The share first rises ", link({ step: rise.step }, element("b", "", riseText(rise))), "."]
      : ["The share has no clear rise."]),
    pays &&
      ` On the same prompt, a response that matches gets a reward of ${formatNumber(pay.matching)}, ` +
        `and one that does not gets ${formatNumber(pay.others)}`,
    pays && note(` (means over ${counted(pay.groups, "group")} with both)`),
    pays && ".",
  );
}

function shareCurve(scope, groups, matching, step) {
  const { view, run } = scope;
  // With other filters, an environment says of which episodes the share is taken.
  const within = hasCondition(view) && view.environment;
  const population = groups.filter((group) => !within || environmentOf(group) === within);
  const steps = randomSteps(population, (episode) => ({
    isMatch: matching.has(episode),
    reward: episode.reward,
  }));
  if (!steps.length) return [element("p", "note", NO_RANDOM_SAMPLE)];
  const share = measured(steps);
  const remarks = share.counts.map((count) => `of ${counted(count, "episode")}`);
  const line = {
    name: "share",
    runs: [run.name],
    colour: run.colour,
    steps: share.steps,
    values: share.values,
    remarks,
  };
  const chart = {
    title: "Share that matches",
    note:
      `of ${counted(sum(share.counts), "episode")}${within ? ` of ${within}` : ""}, ` +
      `kept at random from ${counted(share.steps.length, "step")}`,
    lines: [line],
  };
  const range = [0, Math.max(...share.values) || 1];
  return [
    chartFigure(chart, {
      ...stepChartOptions(scope, step, share.rise),
      range,
      format: formatShare,
    }),
    shareSentences(share, view),
    view.split === "train" && droppedNote(run),
    share.rise && element("p", "note", RISE_MEANING),
  ];
}

function leftOutNote(run, split) {
  const count = run.left_out?.[split];
  return count > 0 && note(`This file leaves out ${counted(count, "stored step")}. ${SERVE_HINT}`);
}

function stepControls({ view, run }, step, groups, matching) {
  const steps = run.stored[view.split];
  const earlier = steps.findLast((other) => other < step);
  const later = steps.find((other) => other > step);
  const turnTo = (other, label) =>
    step === null || other === undefined
      ? element("span", "button off", label)
      : Object.assign(link({ step: other }, label), { className: "button" });
  const matches =
    matching &&
    groups.flatMap(({ episodes }) => episodes).filter((episode) => matching.has(episode)).length;
  const isNearest = view.step !== "" && Number(view.step) !== step;
  return [
    step !== null && turnTo(earlier, "\u2039 Earlier"),
    element(
      "h2",
      "",
      step === null ? "All kept steps, the latest first" : `Step ${formatNumber(step)}`,
    ),
    step !== null && turnTo(later, "Later \u203a"),
    isNearest &&
      element(
        "span",
        "warning nearest",
        `Step ${view.step} has no kept episodes. This is the nearest that has.`,
      ),
    element(
      "span",
      "note count",
      matching
        ? `${counted(matches, "matching episode")} in ${counted(groups.length, "group")}. ` +
            "The others are faint."
        : counted(groups.length, "kept group"),
    ),
    matching && step !== null && link({ step: "" }, "Search all steps"),
    leftOutNote(run, view.split),
  ];
}

function offerEnvironments(groups, view) {
  const names = new Set(present([view.environment, ...groups.map(environmentOf)]));
  setOptions(
    byId("environment"),
    [["", "all"], ...[...names].sort().map((name) => [name, name])],
    view.environment,
  );
}

// Returns the step to show, or null for the matches of all steps.
function chosenStep(view, steps) {
  if (view.step !== "") return nearest(steps, (step) => Math.abs(step - Number(view.step)));
  return isFiltered(view) ? null : steps.at(-1);
}

async function showEpisodes(scope, signal) {
  const { view, run } = scope;
  const steps = run.stored[view.split];
  Object.assign(byId("unfilter"), { href: urlWith(NO_FILTERS), hidden: !isFiltered(view) });
  byId("pattern-problem").hidden = true;
  if (!steps.length) {
    fill(byId("share"));
    fill(
      byId("steps"),
      leftOutNote(run, view.split) ||
        note(
          `This run has kept no episodes of ${view.split === "train" ? "training" : "validation"}.`,
        ),
    );
    return clearGroups(byId("groups"));
  }
  if (held?.attempt !== run.attempt) held = { attempt: run.attempt, step: chosenStep(view, steps) };
  const { step } = held;
  const own = step === null ? [] : await groupsAt(run, view.split, step);
  const sampled = isFiltered(view) ? await sampledGroups(run, view.split, signal) : [];
  offerEnvironments([...own, ...sampled], view);
  try {
    const matching = isFiltered(view)
      ? await matchingEpisodes([...new Set([...sampled, ...own])], view, signal)
      : null;
    signal.throwIfAborted();
    const listed = step === null ? sampled.toSorted((a, b) => b.step - a.step) : own;
    const groups = listed.filter(
      ({ episodes }) => !matching || episodes.some((episode) => matching.has(episode)),
    );
    fill(
      byId("share"),
      ...(matching ? shareCurve(scope, sampled, matching, step) : [mainCurve(scope, step)]),
    );
    fill(byId("steps"), ...stepControls(scope, step, groups, matching));
    await showGroups(byId("groups"), groups, { ...scope, matching, step }, signal);
  } catch (error) {
    if (!(error instanceof SearchError)) throw error;
    Object.assign(byId("pattern-problem"), { textContent: error.message, hidden: false });
    for (const id of ["share", "steps", "groups"]) clearGroups(byId(id));
  }
}
