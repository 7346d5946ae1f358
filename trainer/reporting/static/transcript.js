// Show what the model was sent and what it wrote: as messages, or as tokens.

// A token of this log-prob, a probability of 1%, has the strongest colour.
const LOWEST_LOG_PROB = -4.6;

function messageText({ content, reasoning_content, tool_calls }) {
  const body = Array.isArray(content)
    ? content.map((part) => part.text ?? `[${part.type}]`).join("\n")
    : content;
  const calls = (tool_calls ?? []).map((call) => JSON.stringify(call.function ?? call));
  return present([reasoning_content, body, ...calls]).join("\n");
}

function turn(label, className, text) {
  return element(
    "div",
    `turn ${className}`,
    note(label),
    element("div", className === "model" ? "text in-response" : "text", text),
  );
}

const given = (message) => turn(message.role, "given", messageText(message));

function requestView(messages, tools) {
  return [
    ...(tools?.length ? [turn("tools", "given", JSON.stringify(tools, null, 1))] : []),
    ...messages.map(given),
  ];
}

// A history is stored once: a request is the first `kept` messages of its parent, and then its own.
function wholeRequest(exchanges, index) {
  const chain = [exchanges[index]];
  while (chain[0].parent !== null && chain.length <= exchanges.length)
    chain.unshift(exchanges[chain[0].parent]);
  const messages = chain.reduce(
    (earlier, one) => [...earlier.slice(0, one.kept), ...one.messages, one.reply],
    [],
  );
  return requestView(messages.slice(0, -1), chain.findLast((one) => one.tools)?.tools);
}

function contextChange(exchanges, index) {
  const { parent, kept } = exchanges[index];
  if (!index) return null;
  if (!kept) return `Request ${index + 1} begins a new context.`;
  const continues =
    parent === index - 1 && kept === exchanges[parent].kept + exchanges[parent].messages.length + 1;
  return continues
    ? null
    : `Request ${index + 1} goes back to ${counted(kept, "message")} of request ${parent + 1}.`;
}

// The first request is folded if it only asks the prompt, which stands above the group.
function exchangesView(exchanges, { prompt, kept }) {
  // An earlier release kept only a part of each request.
  const isWhole = !kept.includes("notable");
  return exchanges.flatMap((exchange, index) => {
    const isPrompt = !index && messageText(exchange.messages.at(-1) ?? {}) === prompt;
    const change = contextChange(exchanges, index);
    const reward = exchange.reward === null ? "" : `, reward ${formatNumber(exchange.reward)}`;
    return present([
      change && element("div", "note change", change),
      ...(isPrompt ? [] : exchange.messages.map(given)),
      isWhole &&
        foldout(`Request ${index + 1} as it was sent`, () => wholeRequest(exchanges, index)),
      turn(`reply ${index + 1}${reward}`, "model", exchange.text),
    ]);
  });
}

function token(piece, logProb, isTrained) {
  const node = element(
    "span",
    `token${isTrained ? " trained" : ""}${logProb === null ? " unsampled" : ""}`,
    piece,
  );
  node.classList.toggle("break", piece.startsWith("\n"));
  if (logProb === null) return titled(node, "not sampled");
  const surprise = Math.max(0, Math.min(1, logProb / LOWEST_LOG_PROB));
  node.style.background = `rgb(240 110 40 / ${(0.75 * surprise).toFixed(2)})`;
  const chance = formatShare(Math.exp(logProb));
  const use = isTrained ? "trained" : "not trained";
  return titled(node, `log-prob ${formatNumber(logProb)}, probability ${chance}, ${use}`);
}

function tokensView(segments) {
  return segments.flatMap(({ context, pieces, log_probs, trained }, index) => [
    foldout(segments.length > 1 ? `Context of branch ${index + 1}` : "Context", () => [
      turn("as the template wrote it", "given", context),
    ]),
    element(
      "div",
      "text tokens",
      ...pieces.map((piece, place) => token(piece, log_probs[place], trained[place])),
    ),
  ]);
}

function tokensLegend() {
  const chances = [1, 0.5, 0.1, 0.01].map((chance) =>
    token(` ${formatShare(chance)} `, Math.log(chance), false),
  );
  const kinds = [
    token("trained", 0, true),
    ", ",
    token("not trained", 0, false),
    ", ",
    token("given by a tool or the template", null, false),
  ];
  return element(
    "p",
    "note",
    "A token's probability when it was sampled: ",
    ...chances,
    ". Tokens are ",
    ...kinds,
    ". Point at one for its log-prob.",
  );
}
