"use strict";

const GROUPS_AT_ONCE = 20;
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Strings among the children become text nodes, so nothing that a model wrote is read as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function drawCharts(section, charts) {
  const common = { height: 190, margin: { l: 44, r: 8, t: 8, b: 34 }, font: { family: "system-ui, sans-serif", size: 11 } };
  const options = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]], showSendToCloud: false };
  const areas = charts.map((chart) => {
    const area = element("div", "");
    const caption = element("figcaption", "", chart.title, element("span", "note", chart.note));
    caption.title = chart.note;
    section.append(element("figure", "", caption, area));
    return area;
  });
  // The charts are drawn last, since their widths are known only once all of them are in the page.
  return charts.map((chart, index) => Plotly.newPlot(areas[index], chart.data, { ...common, ...chart.layout }, options));
}

function formatNumber(value) {
  if (value === null) return "-";
  return typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(3))) : String(value);
}

function marked(text, pattern) {
  return pattern ? text.split(pattern).map((piece, index) => (index % 2 ? element("mark", "", piece) : piece)) : [text];
}

function remarks(response) {
  const fields = Object.entries(response.fields)
    .filter(([name]) => name !== "judge_reason")
    .map(([name, value]) => `${name}: ${formatNumber(value)}`);
  if (response.was_cut) fields.push("cut at the length limit");
  if (response.failure) fields.push(`${response.failure.kind ?? "a"} failure: ${response.failure.cause}`);
  else if (response.score === null) fields.push("the reward call failed");
  if (response.trained_tokens === 0) fields.push("not trained on");
  else if (response.parts && response.trained_tokens) fields.push(`${response.trained_tokens} tokens trained on`);
  return fields.join(" \u00b7 ");
}

function responseText(response, pattern) {
  if (!response.parts) return [element("div", "text", ...marked(response.text, pattern))];
  return response.parts.flatMap(({ kind, label, text }) => [
    ...(label ? [element("div", "note", label)] : []),
    element("div", kind === "note" ? "note" : `text ${kind}`, ...marked(text.trim(), pattern)),
  ]);
}

function judgesReason(response, pattern) {
  const reason = response.fields.judge_reason;
  return reason ? [element("div", "note text", ...marked(`Judge: ${reason}`, pattern))] : [];
}

function responseRow(response, pattern) {
  const sign = response.advantage > 0 ? "above" : response.advantage < 0 ? "below" : "";
  return element(
    "tr",
    "response",
    element("td", "number", formatNumber(response.score)),
    element("td", `number ${sign}`, formatNumber(response.advantage)),
    element("td", "number", formatNumber(response.tokens)),
    element("td", "", ...responseText(response, pattern), ...judgesReason(response, pattern), element("div", "note", ...marked(remarks(response), pattern))),
  );
}

function groupCard({ step, group }, pattern) {
  const heading = [
    `step ${step}`,
    ...("row" in group ? [`group ${group.group}`, `row ${group.row}`, group.data_source] : []),
    `${group.responses.length} of ${group.size} responses`,
    `ground truth: ${formatNumber(group.ground_truth)}`,
    ...(group.is_prompt_seen === false ? ["the agent got this prompt, and the model saw the requests below"] : []),
  ].join(" \u00b7 ");
  const titles = ["Score", "Advantage", "Tokens", "Response"].map((title) => element("th", "", title));
  return element(
    "div",
    "group",
    element("div", "note", heading),
    element("div", "prompt text", ...marked(group.prompt, pattern)),
    element("table", "", element("tr", "", ...titles), ...group.responses.map((response) => responseRow(response, pattern))),
  );
}

function matchesSearch(group, pattern) {
  const texts = group.responses.flatMap((response) => [...(response.parts ?? [response]).map(({ text }) => text), remarks(response), response.fields.judge_reason ?? ""]);
  return [group.prompt, ...texts].some((text) => pattern.test(text));
}

function showSamples(limit = GROUPS_AT_ONCE) {
  const steps = data.runs[byId("run").selectedIndex].steps;
  const query = byId("search").value;
  const pattern = query ? new RegExp(`(${query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i") : null;
  const chosen = pattern ? steps : steps.slice(byId("step").valueAsNumber).slice(0, 1);
  const matches = chosen
    .flatMap(({ step, groups }) => groups.map((group) => ({ step, group })))
    .filter(({ group }) => !pattern || matchesSearch(group, pattern));
  byId("step").disabled = Boolean(pattern) || !steps.length;
  byId("step-label").value = pattern ? "all steps" : chosen.length ? `step ${chosen[0].step}` : "";
  byId("count").textContent = steps.length ? `${matches.length} group(s)` : "This run has kept no samples.";
  byId("groups").replaceChildren(...matches.slice(0, limit).map((match) => groupCard(match, pattern)));
  byId("more").hidden = matches.length <= limit;
  byId("more").onclick = () => showSamples(limit + GROUPS_AT_ONCE);
}

function chooseRun() {
  byId("step").max = Math.max(data.runs[byId("run").selectedIndex].steps.length - 1, 0);
  byId("step").value = byId("step").max;
  showSamples();
}

function plotChosenMetric() {
  const name = byId("metric").value;
  if (!Object.hasOwn(data.metrics, name)) return;
  byId("metric").value = "";
  const layout = { xaxis: { title: { text: "step", standoff: 4 } }, showlegend: false, hovermode: "x unified" };
  drawCharts(byId("chosen"), [{ title: "", note: name, data: data.metrics[name], layout }]);
}

byId("metric-names").append(...Object.keys(data.metrics).map((name) => new Option(name)));
byId("metric").onchange = plotChosenMetric;
byId("run").append(...data.runs.map((run) => new Option(run.name)));
byId("run").onchange = chooseRun;
byId("step").oninput = byId("search").oninput = () => showSamples();
chooseRun();
Promise.all([...drawCharts(byId("curves"), data.curves), ...drawCharts(byId("breakdowns"), data.breakdowns)]).then(() => {
  document.body.dataset.drawn = "true";
});
