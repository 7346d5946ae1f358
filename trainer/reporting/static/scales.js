// The arithmetic of a chart: its ticks, the axes of time and tokens, and smoothing.

const SMOOTHING_STEPS = [1, 3, 5, 11, 31, 101, 301, 1001];

function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const size = [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999) * power;
  const first = Math.ceil(low / size - 1e-9);
  const length = Math.min(Math.floor(high / size + 1e-9) - first + 1, 2 * count);
  return Array.from({ length }, (_, index) => Number(((first + index) * size).toPrecision(12)));
}

function formatTick(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 0.001)) return value.toExponential();
  return size < 10_000
    ? String(value)
    : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
}

// Returns the least and the greatest value, moved apart if they are the same.
function extent(values) {
  if (!values.length) return [0, 1];
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const margin = high - low > Math.abs(high) * 1e-9 ? 0 : Math.abs(high) / 2 || 1;
  return [low - margin, high + margin];
}

function interpolated({ steps, values }, step) {
  let [left, right] = [0, steps.length - 1];
  if (step <= steps[left]) return values[left];
  if (step >= steps[right]) return values[right];
  while (right - left > 1) {
    const middle = (left + right) >> 1;
    if (steps[middle] <= step) left = middle;
    else right = middle;
  }
  const share = (step - steps[left]) / (steps[right] - steps[left]);
  return values[left] + share * (values[right] - values[left]);
}

// Returns the axis's label, and the function that places a step of a line on it.
function axisOf(name, runs) {
  const totals = new Map(runs.map((run) => [run.name, run.axes[name]]));
  if (!["time", "tokens"].includes(name))
    return { label: "step", smallest: 1, place: (_, step) => step };
  const longest = Math.max(...[...totals.values()].map(({ values }) => values.at(-1)));
  const timeUnit =
    longest > 10_800 ? ["hours", 3600] : longest > 300 ? ["minutes", 60] : ["seconds", 1];
  const [label, unit] = name === "time" ? timeUnit : ["tokens", 1];
  const place = (line, step) =>
    mean(line.runs.map((run) => interpolated(totals.get(run), step))) / unit;
  return { label, smallest: 0, place };
}

// The window is centred, so that smoothing does not move a rise to a later step.
function smoothed(steps, values, width) {
  let [first, end] = [0, 0];
  return steps.map((step) => {
    while (end < steps.length && steps[end] <= step + width / 2) end++;
    while (steps[first] < step - width / 2) first++;
    return mean(values.slice(first, end));
  });
}

function smoothedLine(line, width) {
  const { steps, values } = line.means ?? line;
  const smooth = (numbers) => numbers && smoothed(steps, numbers, width);
  return { ...line, steps, values: smooth(values), low: smooth(line.low), high: smooth(line.high) };
}
