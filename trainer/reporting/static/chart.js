// Draw a line chart in SVG.

const MARGIN = { left: 46, right: 12, top: 8, bottom: 34 };
const MARKED_POINTS = 40;

// The options are `height`, `axis`, `smoothing`, `zoom`, `range`, `format`, `marks`, `onPick`,
// `onZoom` and `hint`. Only `axis` is needed.
function chartFigure(chart, options) {
  const caption = titled(
    element("figcaption", "", element("b", "", chart.title), note(chart.note)),
    chart.note,
  );
  const area = element("div", "plot");
  area.style.height = `${options.height ?? 180}px`;
  const figure = element("figure", "", caption, area, legend(chart.legend ?? []));
  // The width is known only once the figure is in the page.
  const observer = new ResizeObserver(() => {
    if (!area.isConnected) observer.disconnect();
    else if (area.clientWidth)
      fill(area, plot(chart.lines, area.clientWidth, area.clientHeight, options));
  });
  observer.observe(area);
  return Object.assign(figure, { chart });
}

function stroke({ colour = "#5b6676", dash = "" }) {
  return { stroke: colour, "stroke-dasharray": dash, fill: "none" };
}

function sample(line) {
  return shape(
    "svg",
    { width: 18, height: 8 },
    shape("path", { d: "M0 4H18", "stroke-width": 2, ...stroke(line) }),
  );
}

function legend(entries) {
  return element("div", "legend", ...entries.map((entry) => note(sample(entry), entry.name)));
}

function plot(lines, width, height, options) {
  const isSmoothed = options.smoothing > 1;
  const raw = lines.map((line) => placed(line, options));
  const shown = isSmoothed
    ? lines.map((line) => placed(smoothedLine(line, options.smoothing), options))
    : raw;
  const frame = frameOf(raw, width, height, options);
  const faint = isSmoothed ? raw.filter((line) => !line.low) : [];
  const box = {
    x: MARGIN.left - 4,
    y: 0,
    width: frame.right - MARGIN.left + 8,
    height: frame.bottom + 4,
  };
  // An inner SVG cuts off what a zoom has left outside.
  const inner = shape(
    "svg",
    { ...box, viewBox: Object.values(box).join(" ") },
    ...faint.map((line) =>
      shape("path", { class: "raw", d: path(line, line.values, frame), ...stroke(line) }),
    ),
    ...shown.flatMap((line) => lineShapes(line, frame)),
    ...(options.marks ?? []).flatMap((mark) => markShapes(mark, frame)),
  );
  const svg = shape("svg", { width, height }, ...gridShapes(frame, options), inner);
  followPointer(svg, shown, frame, options);
  return svg;
}

function placed(line, { axis }) {
  return { ...line, places: line.steps.map((step) => axis.place(line, step)) };
}

function frameOf(lines, width, height, { zoom, range }) {
  const [first, last] = zoom ?? extent(lines.flatMap((line) => line.places));
  const isInside = (place) => place >= first && place <= last;
  const visible = (line) =>
    [line.values, line.low ?? [], line.high ?? []].flatMap((values) =>
      values.filter((_, index) => isInside(line.places[index])),
    );
  const [least, most] = range ?? extent(lines.flatMap(visible));
  const [low, high] = [least - (most - least) * 0.04, most + (most - least) * 0.04];
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  return {
    ...{ first, last, low, high, right, bottom, isInside },
    x: (place) => MARGIN.left + ((place - first) / (last - first)) * (right - MARGIN.left),
    y: (value) => bottom - ((value - low) / (high - low)) * (bottom - MARGIN.top),
    placeAt: (x) => first + ((x - MARGIN.left) / (right - MARGIN.left)) * (last - first),
  };
}

function gridShapes(frame, { axis, format = formatTick }) {
  const rows = ticks(frame.low, frame.high, 5).flatMap((value) => [
    shape("path", { class: "grid", d: `M${MARGIN.left} ${frame.y(value)}H${frame.right}` }),
    shape("text", { class: "y", x: MARGIN.left - 7, y: frame.y(value) + 4 }, format(value)),
  ]);
  const columns = ticks(frame.first, frame.last, Math.max(2, frame.right / 55), axis.smallest).map(
    (place) =>
      shape("text", { class: "x", x: frame.x(place), y: frame.bottom + 15 }, formatTick(place)),
  );
  const label = shape(
    "text",
    { class: "axis", x: (MARGIN.left + frame.right) / 2, y: frame.bottom + 29 },
    axis.label,
  );
  return [
    ...rows,
    ...columns,
    label,
    shape("path", { class: "base", d: `M${MARGIN.left} ${frame.bottom}H${frame.right}` }),
  ];
}

const corners = (line, values, frame) =>
  values.map(
    (value, index) => `${frame.x(line.places[index]).toFixed(1)} ${frame.y(value).toFixed(1)}`,
  );
const path = (line, values, frame) => `M${corners(line, values, frame).join("L")}`;

function lineShapes(line, frame) {
  const shapes = [
    shape("path", {
      class: line.is_thin ? "line thin" : "line",
      d: path(line, line.values, frame),
      ...stroke(line),
    }),
  ];
  if (line.low) {
    const outline = [
      ...corners(line, line.low, frame),
      ...corners(line, line.high, frame).reverse(),
    ];
    shapes.unshift(
      shape("path", { class: "band", d: `M${outline.join("L")}Z`, fill: line.colour }),
    );
  }
  const inside = [...line.places.keys()].filter((index) => frame.isInside(line.places[index]));
  return inside.length > MARKED_POINTS
    ? shapes
    : [...shapes, ...inside.map((index) => dot(line, index, frame, 2.2))];
}

function dot(line, index, frame, r) {
  return shape("circle", {
    cx: frame.x(line.places[index]),
    cy: frame.y(line.values[index]),
    r,
    fill: line.colour,
  });
}

function markShapes({ place, label, kind }, frame) {
  const x = frame.x(place);
  const isLate = x > frame.right - 150;
  const text = {
    class: `mark ${kind}`,
    x: x + (isLate ? -6 : 6),
    y: kind === "rise" ? 18 : 32,
    "text-anchor": isLate ? "end" : "start",
  };
  return [
    shape("path", { class: `mark ${kind}`, d: `M${x} ${MARGIN.top}V${frame.bottom}` }),
    shape("text", text, label),
  ];
}

function sparkline(values, colour) {
  const points = values.map(
    (value, index) => `${1 + (index / Math.max(1, values.length - 1)) * 108} ${21 - value * 20}`,
  );
  const area = shape("path", {
    class: "band",
    d: `M1 21L${points.join("L")}L109 21Z`,
    fill: colour,
  });
  return shape(
    "svg",
    { class: "sparkline", width: 110, height: 22 },
    area,
    shape("path", { class: "line", d: `M${points.join("L")}`, ...stroke({ colour }) }),
  );
}
