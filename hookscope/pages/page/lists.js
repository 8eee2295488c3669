// What the pages with a list of tasks share.

// A search compares texts in this form, so that case, accents and runs of white space do not matter.
const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").replace(/\s+/g, " ").toLowerCase();

// A link to a task opens it. `showAll` clears the filters, in case they hide it.
function followLinks(showAll) {
  function follow(hash) {
    const target = document.getElementById(hash.slice(1)) ?? document.getElementById(decodeURIComponent(hash.slice(1)));
    if (target?.matches("details")) {
      if (target.hidden) showAll();
      target.open = true;
    }
    return target;
  }
  addEventListener("hashchange", () => follow(location.hash)?.scrollIntoView());
  // A link to the address that the page already has changes no hash.
  document.addEventListener("click", ({ target }) => target.matches("a[href^='#']") && follow(target.hash));
  // Plots above the target grow as they are drawn, so the page scrolls once they are there.
  requestAnimationFrame(() => follow(location.hash)?.scrollIntoView());
}

// Where the folded `words` stand in a text, as pairs of a start and a stop.
function matchesIn(text, words) {
  if (!words || !folded(text).includes(words)) return [];
  const pieces = [...text.matchAll(/\s+|\P{M}\p{M}*|\p{M}+/gu)], forms = pieces.map((piece) => folded(piece[0]));
  const owners = forms.flatMap((form, n) => Array(form.length).fill(pieces[n])), whole = forms.join(""), found = [];
  for (let at = whole.indexOf(words); at >= 0; at = whole.indexOf(words, at + words.length)) {
    const last = owners[at + words.length - 1];
    found.push([owners[at].index, last.index + last[0].length]);
  }
  return found;
}

// Highlights the words in these elements, without changing them.
function showMatches(elements, words) {
  const ranges = [];
  for (const element of words ? elements : []) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), nodes = [];
    for (let start = 0; walker.nextNode(); start += walker.currentNode.length) nodes.push([walker.currentNode, start]);
    const at = (place) => { const [node, start] = nodes.findLast(([, start]) => start <= place); return [node, place - start]; };
    for (const [start, stop] of matchesIn(element.textContent, words)) {
      const range = new Range();
      range.setStart(...at(start));
      range.setEnd(...at(stop));
      ranges.push(range);
    }
  }
  CSS.highlights?.set("match", new Highlight(...ranges.slice(0, 5000)));
}

// The byte-order mark tells Excel that the file is UTF-8.
function saveLines(name, lines) {
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines.map((line) => `${line}\r\n`)], { type: "text/csv;charset=utf-8" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}
