// Measure how often episodes match, when that share first rose, and how the reward treats them.
// A step is `{ step, groups }`, and a group is a list of `{ isMatch, reward }`.

// These are in standard errors. The first is stricter, since it says that there is a rise at all.
const CLEAR_RISE = 3.5;
const EARLIER_RISE = 3;

const shareOf = (episodes) => mean(episodes.map(({ isMatch }) => Number(isMatch)));

// The responses to one prompt are alike, so a group counts as one observation.
function tally(shares) {
  return {
    count: shares.length,
    total: sum(shares),
    squares: sum(shares.map((share) => share * share)),
  };
}

function joined(a, b, sign = 1) {
  return {
    count: a.count + sign * b.count,
    total: a.total + sign * b.total,
    squares: a.squares + sign * b.squares,
  };
}

// Returns by how much the share of `after` is above that of `before`, also in standard errors.
function difference(before, after) {
  const all = joined(before, after);
  const variance = all.squares / all.count - (all.total / all.count) ** 2;
  const gain = after.total / after.count - before.total / before.count;
  const error = Math.sqrt(variance * (1 / before.count + 1 / after.count));
  return { gain, errors: variance > 1e-12 ? gain / error : 0 };
}

// Returns the place at which the steps from there on are most clearly above those before.
function clearestRise(tallies) {
  const all = tallies.reduce((a, b) => joined(a, b), tally([]));
  let [before, best] = [tally([]), { errors: 0 }];
  for (let place = 1; place < tallies.length; place++) {
    before = joined(before, tallies[place - 1]);
    const rise = difference(before, joined(all, before, -1));
    if (rise.errors > best.errors) best = { ...rise, place };
  }
  return best;
}

// The clearest rise is the middle of a climb, so the steps before it are searched for its start.
function firstRise(steps) {
  const tallies = steps.map(({ groups }) => tally(groups.map(shareOf)));
  const clearest = clearestRise(tallies);
  if (clearest.errors < CLEAR_RISE) return null;
  let { place } = clearest;
  for (;;) {
    const earlier = clearestRise(tallies.slice(0, place));
    if (earlier.errors < EARLIER_RISE || earlier.gain < clearest.gain / 20) break;
    place = earlier.place;
  }
  return { step: steps[place].step, after: steps[place - 1].step };
}

// Training compares the responses to one prompt, so that is where a reward shows what it pays for.
function payOf(groups) {
  const sides = groups.map((group) =>
    [true, false].map((side) =>
      group.filter((one) => one.isMatch === side && one.reward !== null).map((one) => one.reward),
    ),
  );
  const mixed = sides.filter((pair) => pair.every((rewards) => rewards.length));
  if (!mixed.length) return null;
  const [matching, others] = [0, 1].map((side) => mean(mixed.map((pair) => mean(pair[side]))));
  return { matching, others, groups: mixed.length };
}

function measured(steps) {
  return {
    steps: steps.map(({ step }) => step),
    values: steps.map(({ groups }) => shareOf(groups.flat())),
    counts: steps.map(({ groups }) => groups.flat().length),
    rise: firstRise(steps),
    pay: payOf(steps.flatMap(({ groups }) => groups)),
  };
}
