// The tab of prompts: those that rose and fell most, and one prompt through training.

function moverRow(prompt, [low, high], run) {
  const [before, after] = prompt.means;
  const target = { prompt: promptKey(prompt), step: prompt.line.steps.at(-1) };
  const name = dotted([prompt.environment, `row ${prompt.row}`, counted(prompt.groups, "group")]);
  return [
    element(
      "div",
      "",
      link(target, element("span", "clamped", prompt.text || `Row ${prompt.row}`)),
      note(...name),
    ),
    link(
      target,
      sparkline(
        prompt.line.values.map((value) => (value - low) / (high - low)),
        run.colour,
      ),
    ),
    element("span", "number", `${formatNumber(before)} \u2192 ${formatNumber(after)}`),
    signed(after - before),
  ];
}

function noMovers({ seen }, view) {
  if (!seen) return element("p", "note", "This run has logged no such groups.");
  const elsewhere =
    view.split === "train"
      ? [" Those of ", link({ split: "validation" }, "validation"), " are scored each time."]
      : [];
  return element(
    "p",
    "note",
    `None of the ${counted(seen, "prompt")} has been scored at two steps yet.`,
    ...elsewhere,
  );
}

async function showMovers({ view, overview, run }, signal) {
  const movers = await load(overview.version, "movers", run.id, view.split);
  signal.throwIfAborted();
  clearGroups(byId("prompt-groups"));
  if (!movers.seen_again) return fill(byId("prompts"), noMovers(movers, view));
  const range = extent([...movers.rose, ...movers.fell].flatMap(({ line }) => line.values));
  const list = (id, title, prompts) => {
    const rows = table(
      ["Prompt", "Over the run", "Mean score", "Change"],
      prompts.map((prompt) => moverRow(prompt, range, run)),
    );
    return Object.assign(
      element("section", "movers", element("h2", "", title), prompts.length ? rows : note("None.")),
      { id },
    );
  };
  const summary =
    `Of the ${counted(movers.seen_again, "prompt")} scored at two steps or more, ` +
    `${movers.risen} rose and ${movers.fallen} fell. `;
  const method =
    "The first half of each prompt's groups is compared with the last half. " +
    "With few groups, a large change can be chance.";
  fill(
    byId("prompts"),
    element("p", "note", summary, method),
    element(
      "div",
      "pair",
      list("rose", "Rose most", movers.rose),
      list("fell", "Fell most", movers.fell),
    ),
  );
}

async function showPrompt(scope, signal) {
  const { view, overview, run } = scope;
  const [row, ...name] = view.prompt.split(":");
  const courses =
    (await load(overview.version, "prompt", run.id, view.split, name.join(":"), Number(row))) ?? [];
  // If the data has changed at a resume, the row is the prompt that it was at the view's step.
  const covers = ({ line }, step) => line.steps[0] <= step && step <= line.steps.at(-1);
  const course = courses.find((one) => covers(one, Number(view.step))) ?? courses[0];
  const isOwn = (group) =>
    promptKey(group) === view.prompt && (courses.length < 2 || covers(course, group.step));
  const groups = (await sampledGroups(run, view.split, signal)).filter(isOwn);
  const options = {
    ...chartOptions(view, overview),
    height: 170,
    hint: groups.length > 0 && "Click to go to the nearest kept group",
  };
  options.onPick = (_, step) =>
    nearest([...byId("prompt-groups").querySelectorAll(".group")], (card) =>
      Math.abs(card.step - step),
    )?.scrollIntoView();
  const lines = course
    ? [{ ...course.line, name: "mean score", runs: [run.name], colour: run.colour }]
    : [];
  fill(
    byId("prompts"),
    element(
      "div",
      "controls",
      element("h2", "", ...dotted([name.join(":"), `Row ${row} through training`])),
      link({ prompt: "" }, "The prompts that rose and fell most"),
    ),
    course &&
      chartFigure(
        { title: "Mean score", note: `of all its ${counted(course.groups, "group")}`, lines },
        options,
      ),
    element(
      "p",
      "note",
      groups.length
        ? `The responses of ${counted(groups.length, "group")} were kept. The earliest is first.`
        : "None of its responses were kept.",
    ),
  );
  await showGroups(
    byId("prompt-groups"),
    groups,
    { ...scope, step: groups.length <= GROUPS_AT_ONCE && groups.length },
    signal,
  );
}

const showPrompts = (scope, signal) => (scope.view.prompt ? showPrompt : showMovers)(scope, signal);
