// The tab of curves, and what all charts share: the axis, smoothing and zoom.

function chartOptions(view, overview) {
  const zoom = view.zoom.split("~").map(Number);
  return {
    axis: axisOf(view.axis, overview.runs),
    smoothing: Number(view.smoothing),
    zoom: zoom[1] > zoom[0] ? zoom : null,
    onZoom: (range) => go({ zoom: range.map((place) => Number(place.toPrecision(6))).join("~") }),
    hint: "Click to read the episodes",
  };
}

function curveFigure(chart, { view, overview, run }) {
  const split = chart.is_validation ? "validation" : "train";
  const onPick = (line, step) => {
    const picked = line.runs.includes(run.name)
      ? run
      : overview.runs.find(({ name }) => name === line.runs[0]);
    go({ ...NO_FILTERS, tab: "episodes", run: picked.id, split, step });
  };
  return chartFigure(chart, { ...chartOptions(view, overview), onPick });
}

async function chosenFigure(name, scope) {
  const chart = (await load(scope.overview.version, "metric", name)) ?? {
    title: "",
    note: name,
    lines: [],
  };
  const figure = curveFigure(chart, scope);
  const others = listIn(scope.view.metrics).filter((other) => other !== name);
  figure.append(
    titled(
      Object.assign(link({ metrics: others.join("\n") }, "\u00d7"), { className: "remove" }),
      "Remove",
    ),
  );
  return figure;
}

function offerMetrics({ view, overview }) {
  setOptions(
    byId("metric-names"),
    overview.metrics.map((name) => [name, name]),
  );
  byId("metric").onchange = ({ target }) => {
    if (!overview.metrics.includes(target.value)) return;
    go({ metrics: [...new Set([...listIn(view.metrics), target.value])].join("\n") });
    target.value = "";
  };
}

async function showCurves(scope, signal) {
  const figures = scope.overview.curves.map((chart) => curveFigure(chart, scope));
  fill(byId("curves"), ...(figures.length ? figures : [note("No step has been logged yet.")]));
  offerMetrics(scope);
  const chosen = await Promise.all(
    listIn(scope.view.metrics).map((name) => chosenFigure(name, scope)),
  );
  signal.throwIfAborted();
  fill(byId("chosen"), ...chosen);
  document.body.dataset.drawn = "";
  await showChanges(scope, signal);
}
