// Let the reader point at a chart's steps, click one, or drag to zoom.

const DRAG_PIXELS = 6;

// Returns each line's point that is nearest in x, and among those the one nearest to the pointer.
function pointsAt(lines, frame, x, y) {
  const gap = ({ line, index }) => Math.abs(frame.x(line.places[index]) - x);
  const points = lines.map((line) => ({
    line,
    index: nearest([...line.places.keys()], (index) => gap({ line, index })),
  }));
  const picked = nearest(points, (point) =>
    Math.hypot(gap(point), frame.y(point.line.values[point.index]) - y),
  );
  return { picked, points: points.filter((point) => gap(point) <= gap(picked) + 12) };
}

function followPointer(svg, lines, frame, options) {
  if (!lines.length) return;
  const cursor = svg.appendChild(shape("g", {}));
  const position = (event) => [
    event.clientX - svg.getBoundingClientRect().left,
    event.clientY - svg.getBoundingClientRect().top,
  ];
  let start = null;
  const isDrag = (x) => options.onZoom && start !== null && Math.abs(x - start) > DRAG_PIXELS;
  const leave = () => {
    fill(cursor);
    byId("tooltip").hidden = true;
    start = null;
  };
  svg.onpointerleave = leave;
  svg.onpointerdown = (event) => (start = event.button ? null : position(event)[0]);
  svg.onpointermove = (event) => {
    const [x, y] = position(event);
    if (isDrag(x)) {
      fill(
        cursor,
        shape("rect", {
          class: "drag",
          x: Math.min(x, start),
          width: Math.abs(x - start),
          height: frame.bottom,
        }),
      );
      return;
    }
    const { picked, points } = pointsAt(lines, frame, x, y);
    fill(
      cursor,
      ...points.map((point) => dot(point.line, point.index, frame, point === picked ? 4.5 : 3)),
    );
    showTooltip(event, picked, points, options);
  };
  svg.onpointerup = (event) => {
    const [x, y] = position(event);
    const { line, index } = pointsAt(lines, frame, x, y).picked;
    if (isDrag(x)) options.onZoom([Math.min(x, start), Math.max(x, start)].map(frame.placeAt));
    else if (start !== null) options.onPick?.(line, line.steps[index]);
    leave();
  };
}

function showTooltip(event, picked, points, { format = formatNumber, hint }) {
  const step = picked.line.steps[picked.index];
  const rows = points.slice(0, 12).map(({ line, index }) => {
    const band = line.low && ` (${format(line.low[index])} to ${format(line.high[index])})`;
    const ownStep = line.steps[index] !== step && ` at step ${line.steps[index]}`;
    return element(
      "div",
      "",
      sample(line),
      element("b", "", format(line.values[index])),
      band,
      ownStep,
      " ",
      note(line.remarks?.[index] ?? line.name),
    );
  });
  const tooltip = byId("tooltip");
  fill(tooltip, element("b", "", `Step ${formatNumber(step)}`), ...rows, hint && note(hint));
  tooltip.hidden = false;
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${event.clientY + 16}px`;
}
