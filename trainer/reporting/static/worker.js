// The thread that reads all the texts, so that the page never waits for it.

const MOST_MARKS = 200;

function compiled(pattern, flags) {
  try {
    return new RegExp(pattern, `${flags}u`);
  } catch {
    // Unicode mode refuses what people often type, such as a lone brace or an escaped dash.
    return new RegExp(pattern, flags);
  }
}

function matches(pattern, texts) {
  const expression = compiled(pattern, "i");
  return texts.map((text) => expression.test(text));
}

function spans(pattern, texts) {
  const expression = compiled(pattern, "gi");
  const spansIn = (text) =>
    Array.from(text.matchAll(expression), (found) => [found.index, found.index + found[0].length]);
  return texts.map((text) =>
    spansIn(text)
      .filter(([start, end]) => end > start)
      .slice(0, MOST_MARKS),
  );
}

onmessage = ({ data: [job, ...inputs] }) => {
  try {
    postMessage({ result: { matches, spans, risenPhrases }[job](...inputs) });
  } catch (error) {
    postMessage({ problem: error.message });
  }
};
