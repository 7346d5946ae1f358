// Find the words, phrases and kinds of character that have spread most among a run's responses.
// A step is `{ step, groups }`, and a group is a list of `{ text, reward }`.

const LONGEST_PHRASE = 3;
const CANDIDATES = 40;
const SHOWN_PHRASES = 8;
const SMALLEST_GAIN = 0.05;
// Each end of the run has at least this many groups, and grows no further past these characters.
const END_GROUPS = 16;
const END_CHARACTERS = 1_000_000;
const NUMBER = "\\d+";
const WORDS = /\d+|[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}]|[\p{L}\p{M}_]+|\S/gu;
const KINDS = {
  "any digit": "\\d",
  "no digit": "^\\D*$",
  "no letter": "^\\P{L}*$",
  "an empty response": "^\\s*$",
  "a line break": "\\S\\s*\\n\\s*\\S",
  "a character outside ASCII": "[^\\x00-\\x7f]",
  "an emoji": "\\p{Extended_Pictographic}",
  "a word twice in a row": "\\b(\\w{1,30})\\s+\\1\\b",
  "a character five times in a row": "(\\S)\\1{4}",
  "three numbers in a row": "\\d[,; ]+\\d{1,20}[,; ]+\\d",
};

const escaped = (word) => word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");

// A number counts as itself, and in a phrase as any number.
function phrasesIn(text) {
  const words = text.toLowerCase().match(WORDS) ?? [];
  const general = words.map((word) => (/^\d/.test(word) ? NUMBER : word));
  const found = new Set(words);
  for (let length = 2; length <= LONGEST_PHRASE; length++) {
    for (let end = length; end <= words.length; end++)
      found.add(general.slice(end - length, end).join(" "));
  }
  return found;
}

function described(phrase) {
  const words = phrase.split(" ");
  const edge = (word) => (/^\w+$/.test(word) ? "\\b" : "");
  const gap = (index) => (words[index] === NUMBER && words[index - 1] === NUMBER ? "\\s+" : "\\s*");
  const body = words.map(
    (word, index) => (index ? gap(index) : "") + (word === NUMBER ? word : escaped(word)),
  );
  const label = words.map((word) => (word === NUMBER ? "<number>" : word)).join(" ");
  return { label, words, pattern: edge(words[0]) + body.join("") + edge(words.at(-1)) };
}

// Returns how many steps make an end of the run: about a tenth of it, and never over half.
function endLength(steps) {
  let [length, groups, characters] = [0, 0, 0];
  const wantsMore = () =>
    groups < END_GROUPS || (length < steps.length / 10 && characters < END_CHARACTERS);
  while (length < Math.floor(steps.length / 2) && wantsMore()) {
    groups += steps[length].groups.length;
    characters += sum(steps[length].groups.flat().map(({ text }) => text.length));
    length++;
  }
  return length;
}

function phraseShares(steps) {
  const episodes = steps.flatMap(({ groups }) => groups.flat());
  const shares = new Map();
  for (const { text } of episodes) {
    for (const phrase of phrasesIn(text))
      shares.set(phrase, (shares.get(phrase) ?? 0) + 1 / episodes.length);
  }
  return shares;
}

function candidates(early, late) {
  const before = phraseShares(early);
  const gains = [...phraseShares(late)].map(([phrase, share]) => [
    phrase,
    share - (before.get(phrase) ?? 0),
  ]);
  const best = gains.filter(([, gain]) => gain >= SMALLEST_GAIN).sort((a, b) => b[1] - a[1]);
  const kinds = Object.entries(KINDS).map(([label, pattern]) => ({
    label,
    pattern,
    words: [],
    isKind: true,
  }));
  return [...kinds, ...best.slice(0, CANDIDATES).map(([phrase]) => described(phrase))];
}

function matched(steps, pattern) {
  const expression = new RegExp(pattern, "iu");
  const judged = ({ text, reward }) => ({ isMatch: expression.test(text), reward });
  return steps.map(({ step, groups }) => ({
    step,
    groups: groups.map((group) => group.map(judged)),
  }));
}

// Two phrases say the same if they share a word, and are mostly in the same responses.
function isAlike(a, b) {
  const both = a.hits.filter((hit, index) => hit && b.hits[index]).length;
  const either = a.hits.filter((hit, index) => hit || b.hits[index]).length;
  return a.words.some((word) => b.words.includes(word)) && both >= 0.7 * either;
}

function risenPhrases(steps) {
  const [early, late] = [
    steps.slice(0, endLength(steps)),
    steps.slice(steps.length - endLength(steps.toReversed())),
  ];
  if (!early.length) return { phrases: [] };
  const risen = candidates(early, late).flatMap((candidate) => {
    const ends = [early, late].map((end) =>
      matched(end, candidate.pattern).flatMap(({ groups }) => groups),
    );
    const [before, after] = ends.map((groups) => shareOf(groups.flat()));
    const { errors } = difference(...ends.map((groups) => tally(groups.map(shareOf))));
    if (after - before < SMALLEST_GAIN || errors < EARLIER_RISE) return [];
    const hits = ends[1].flat().map(({ isMatch }) => isMatch);
    return [{ ...candidate, before, after, hits, ...measured(matched(steps, candidate.pattern)) }];
  });
  // What the reward pays for comes before what has only come along with it.
  const pays = ({ pay }) => (pay ? Math.max(0, pay.matching - pay.others) : 0);
  const most = Math.max(...risen.map(pays)) || 1;
  const weight = (one) => (one.after - one.before) * (0.5 + pays(one) / most);
  const chosen = [];
  for (const one of risen.sort((a, b) => weight(b) - weight(a))) {
    if (!chosen.some((other) => isAlike(one, other))) chosen.push(one);
  }
  const span = (end) => [end[0].step, end.at(-1).step];
  return { phrases: chosen.slice(0, SHOWN_PHRASES), early: span(early), late: span(late) };
}
