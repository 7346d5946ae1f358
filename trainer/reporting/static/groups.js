// Show groups: each prompt with its responses side by side.

const GROUPS_AT_ONCE = 10;
const LONG_RESPONSE = 400;
const KEPT_FOR = {
  best: "kept as the best",
  worst: "kept as the worst",
  failure: "kept for a failure",
};

const promptKey = ({ environment, row }) => `${row}:${environment}`;
const dotted = (parts) =>
  present(parts).flatMap((part, index) => (index ? [" \u00b7 ", part] : [part]));

// A rubric's reason has a line such as "1 (60%): ..." for each criterion.
function judgesReason(reason) {
  const lines = String(reason).replace(/^(\d+) \((\d+%)\):/gm, "Criterion $1 is $2 met:");
  return element("div", "reason", note("The judge's reason"), element("div", "in-fields", lines));
}

function rewardTerms({ terms, reward }) {
  if (terms.length < 2 && (terms[0]?.score ?? reward) === reward) return null;
  const shown = terms.map(
    ({ name, score, weight }) =>
      `${name} ${formatNumber(score)}${weight === 1 ? "" : ` \u00d7 ${formatNumber(weight)}`}`,
  );
  return element("div", "note terms", `Reward = ${shown.join(" + ")}`);
}

function otherFields({ fields, terms, reward }) {
  const isShown = (name, value) =>
    name === "judge_reason" ||
    (name === "acc" && value === reward) ||
    (name === "feedback" && value === fields.judge_reason) ||
    terms.some((term) => term.name === name);
  const others = Object.entries(fields).filter(
    ([name, value]) => value !== null && !isShown(name, value),
  );
  return (
    others.length > 0 &&
    element(
      "div",
      "note fields in-fields",
      ...dotted(others.map(([name, value]) => `${name}: ${formatNumber(value)}`)),
    )
  );
}

function episodeHeading({ reward, advantage, tokens, trained_tokens, was_cut }, isTraining) {
  const isPartly = isTraining && trained_tokens !== null && trained_tokens !== tokens;
  const length = [
    tokens !== null && counted(tokens, "token"),
    isPartly && `${trained_tokens || "not"} trained`,
    was_cut && "cut",
  ];
  return element(
    "div",
    "heading",
    element(
      "span",
      "",
      note("reward "),
      element("b", "reward", reward === null ? "none" : formatNumber(reward)),
    ),
    advantage !== null && element("span", "", note("advantage "), signed(advantage)),
    element("span", "note right", present(length).join(", ")),
  );
}

function episodeBody(episode, group, details, view) {
  if (view.tokens && details?.segments.length) return tokensView(details.segments);
  if (details?.exchanges.length) return exchangesView(details.exchanges, group);
  return [
    episode.text
      ? element("div", "text in-response", episode.text)
      : note("The response is empty."),
  ];
}

function episodeCard(episode, group, details, { view, matching }) {
  const failure =
    (episode.failure || episode.failure_kind) &&
    `Failure${episode.failure_kind ? ` (${episode.failure_kind})` : ""}: ${episode.failure ?? ""}`;
  return element(
    "div",
    matching && !matching.has(episode) ? "response unmatched" : "response",
    episodeHeading(episode, view.split === "train"),
    element("div", "body", ...episodeBody(episode, group, details, view)),
    failure && element("div", "failure in-fields", failure),
    rewardTerms(episode),
    otherFields(episode),
    episode.fields.judge_reason && judgesReason(episode.fields.judge_reason),
  );
}

function groupHeading(group, view) {
  const { step, row, episodes, group_size, kept } = group;
  const canFollow = row !== null && view.tab !== "prompts";
  return element(
    "div",
    "heading note",
    element(
      "span",
      "",
      ...dotted([
        element("b", "", `Step ${formatNumber(step)}`),
        environmentOf(group),
        row !== null && `row ${row}`,
        group_size > episodes.length && `${episodes.length} of ${group_size} responses`,
        ...(isRandom(group) ? [] : kept.map((reason) => KEPT_FOR[reason])),
      ]),
    ),
    canFollow &&
      element(
        "span",
        "right",
        link({ tab: "prompts", prompt: promptKey(group), step }, "This prompt through training"),
      ),
  );
}

async function groupCard(group, scope) {
  const { run, view } = scope;
  const details = await load(run.attempt, "details", run.id, view.split, group.step);
  const bestFirst = group.episodes.toSorted(
    (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE),
  );
  const first = details?.[group.episodes[0].index];
  const isLong =
    first?.exchanges.length || group.episodes.some(({ text }) => text.length > LONG_RESPONSE);
  const truth =
    group.gts !== null &&
    group.gts !== "" &&
    element(
      "div",
      "truth",
      note("ground truth"),
      element(
        "div",
        "text",
        typeof group.gts === "object" ? JSON.stringify(group.gts) : String(group.gts),
      ),
    );
  const card = element(
    "article",
    "group",
    groupHeading(group, view),
    element("div", "question", element("div", "text in-prompt", group.prompt), truth),
    first?.messages.length > 1 &&
      !first.exchanges.length &&
      foldout("The request as it was sent", () =>
        requestView(first.messages.slice(0, -1), first.tools),
      ),
    !details && note(`This file has no room for this step's requests and tokens. ${SERVE_HINT}`),
    view.tokens &&
      first &&
      !first.segments.length &&
      note("The tokens of this group were not stored."),
    element(
      "div",
      isLong ? "responses long" : "responses",
      ...bestFirst.map((episode) => episodeCard(episode, group, details?.[episode.index], scope)),
    ),
  );
  return Object.assign(card, { step: group.step });
}

// Returns the first groups, with a button for more. The scope has `run`, `view` and `matching`.
async function groupList(groups, scope, signal) {
  const cards = await Promise.all(
    groups.slice(0, GROUPS_AT_ONCE).map((group) => groupCard(group, scope)),
  );
  const list = element("div", "", ...cards);
  if (scope.matching) await highlight(list, scope.view, signal);
  const rest = groups.slice(GROUPS_AT_ONCE);
  if (rest.length) {
    const more = list.appendChild(
      element("button", "more", `Show more (${counted(rest.length, "group")} left)`),
    );
    more.onclick = () => {
      more.disabled = true;
      groupList(rest, scope, new AbortController().signal).then(
        (next) => more.replaceWith(next),
        showError,
      );
    };
  }
  return list;
}

// A new step of a live run leaves the list alone, and with it what the reader has opened.
async function showGroups(node, groups, scope, signal) {
  const { smoothing, axis, zoom, ...chosen } = scope.view;
  const signature = JSON.stringify([chosen, scope.run.attempt, groups.length > 0, scope.step]);
  if (node.signature === signature) return;
  const list = await groupList(groups, scope, signal);
  signal.throwIfAborted();
  fill(node, scope.view.tokens && groups.length > 0 && tokensLegend(), list);
  node.signature = signature;
}

function clearGroups(node) {
  fill(node);
  node.signature = null;
}
