// Rows are shown some at a time, and a conversation is drawn only once it is opened.
const AT_ONCE = 50, AROUND = 60, VERDICTS = { r: "real", f: "false" };
const { rows, header, subject } = JSON.parse(document.getElementById("listed").textContent);
const [list, more, search, count, onlyAlarms, onlyUnmarked, marked] = ["rows", "more", "search", "count", "alarms", "unmarked", "marked"].map(id => document.getElementById(id));
let matching = rows, most = AT_ONCE, words = "", current = null, isKept = true;

// A mark goes by what is looked for and by the row's text, so it outlasts a scan that grows or gets a new probe.
const nameOf = row => JSON.stringify(["hookscope", ...subject, row.key]);

function stored(use) {
  try { return use(localStorage); } catch { isKept = false; }
}

function mark(row, verdict) {
  const chosen = row.verdict === verdict ? null : verdict;
  stored(store => chosen ? store.setItem(nameOf(row), chosen) : store.removeItem(nameOf(row)));
  for (const same of rows.filter(other => other.key === row.key)) same.verdict = chosen;
  showMarks();
}

function showMarks() {
  for (const row of rows) {
    row.badge.textContent = row.verdict ? `marked ${row.verdict}` : "";
    for (const button of row.buttons ?? []) button.setAttribute("aria-pressed", button.value === row.verdict);
  }
  const [real, wrong] = Object.values(VERDICTS).map(verdict => rows.filter(row => row.verdict === verdict).length);
  marked.textContent = `Marked: ${real} real, ${wrong} false.` + (isKept ? "" : " This browser does not keep marks, so download them.");
  document.getElementById("save-verdicts").disabled = !real && !wrong;
}

function element(tag, name, ...children) {
  const made = Object.assign(document.createElement(tag), { className: name });
  made.append(...children);
  return made;
}

function said(name, [before, stretch, after]) {
  return Object.assign(element("span", name, before, stretch && element("mark", "", stretch), after), { dir: "auto" });
}

const head = (text, most) => [...text].slice(0, most).join("") + ([...text].length > most ? "…" : "");
const tail = (text, most) => ([...text].length > most ? "…" : "") + [...text].slice(-most).join("");

function excerpt(row) {
  const [before, stretch, after] = row.texts.find(text => text.pieces[1])?.pieces ?? [];
  if (!stretch) return element("span", "excerpt", "No single message stands for this score.");
  return said("excerpt", [tail(before.slice(-4 * AROUND), AROUND), head(stretch, 4 * AROUND), head(after.slice(0, 4 * AROUND), AROUND)]);
}

function conversation(row) {
  const gap = characters => characters ? element("p", "note", `… ${characters.toLocaleString("en")} characters are only in scan.csv …`) : "";
  const turns = row.texts.map(text => {
    const name = text.role === "text" ? "" : element("b", "role", text.message === null ? text.role : `${text.message} · ${text.role}`);
    return element("p", "", name, said(text.role === "call" ? "said call" : "said", text.pieces));
  });
  return Object.assign(element("div", "conversation", gap(row.left_out[0]), ...turns, gap(row.left_out[1])), { tabIndex: 0 });
}

function open(row) {
  current = row;
  if (row.buttons) return;
  row.buttons = Object.values(VERDICTS).map(value => Object.assign(element("button", "", `Mark as ${value}`), { type: "button", value, onclick: () => mark(row, value) }));
  const link = Object.assign(element("a", "", "Link to this row"), { href: `#row-${row.row}` }), box = conversation(row);
  row.details.append(box, element("div", "bar", ...row.buttons, link));
  const stretch = box.querySelector("mark");
  box.scrollTop = stretch ? stretch.offsetTop - box.clientHeight / 3 : box.scrollHeight;
  showMarks();
  highlight();
}

function entry(row) {
  const p = row.p < 1e-6 ? "p < 0.000001" : `p ${row.p?.toPrecision(2)}`;
  const facts = [row.p !== null && p, `score ${row.score.toFixed(1)}`, row.role && row.role !== "text" && `in: ${row.role}`];
  row.verdict = stored(store => store.getItem(nameOf(row)));
  [row.badge, row.hit] = [element("span", "verdict"), element("span", "hit")];
  const top = element("span", "facts", element("b", "", `Row ${row.row}`), row.alarm ? element("span", "alarm", "alarm") : "", row.badge,
    ...facts.filter(Boolean).map(fact => element("span", "", fact)));
  const columns = row.columns.length ? element("span", "columns", "The file says: ", row.columns.map(pair => pair.join(": ")).join(" · ")) : "";
  row.details = Object.assign(element("details", "", element("summary", "", top, excerpt(row), columns, row.hit)), { id: `row-${row.row}` });
  row.details.addEventListener("toggle", () => row.details.open && open(row));
  row.details.addEventListener("focusin", () => (current = row));
  return row.details;
}

function highlight() {
  showMatches(list.querySelectorAll("details:not([hidden]) :is(.facts b, .excerpt, .columns, .hit, .said)"), words);
}

function show() {
  const shown = new Set(matching.slice(0, most));
  for (const row of rows) {
    row.details.hidden = !shown.has(row);
    const text = shown.has(row) && words && row.texts.map(one => one.pieces.join("")).find(one => folded(one).includes(words));
    const [start, stop] = (text && matchesIn(text, words)[0]) || [];
    row.hit.textContent = stop ? `Match: ${tail(text.slice(0, start), AROUND / 2)}${text.slice(start, stop)}${head(text.slice(stop), AROUND / 2)}` : "";
  }
  more.hidden = shown.size === matching.length;
  count.value = `${shown.size.toLocaleString("en")} of ${matching.length.toLocaleString("en")}`;
  highlight();
}

function filter() {
  words = folded(search.value).trim();
  const text = row => row.text ??= folded([`row ${row.row}`, ...row.columns.map(pair => pair.join(": ")), ...row.texts.map(one => one.pieces.join(""))].join("\n"));
  matching = rows.filter(row => (row.alarm || !onlyAlarms?.checked) && !(row.verdict && onlyUnmarked.checked) && (!words || text(row).includes(words)));
  show();
}

function move(step) {
  const after = row => step * (rows.indexOf(row) - rows.indexOf(current)) > 0;
  const next = (step > 0 ? matching : matching.toReversed()).find(row => (row.alarm || !onlyAlarms) && after(row));
  if (!next) return;
  most = Math.max(most, matching.indexOf(next) + 1);
  show();
  if (current) current.details.open = false;
  next.details.open = true;
  open(next);
  next.details.firstChild.focus({ preventScroll: true });
  next.details.scrollIntoView();
}

const save = (name, chosen) => saveLines(name, [header, ...chosen.map(row => `${row.line},${row.verdict ?? ""}`)]);
const form = document.querySelector("form");
form.addEventListener("input", filter);
form.addEventListener("submit", event => event.preventDefault());
more.addEventListener("click", () => { most += AT_ONCE; show(); });
document.getElementById("save-verdicts").addEventListener("click", () => save("verdicts.csv", rows.filter(row => row.verdict)));
document.getElementById("save-rows").addEventListener("click", () => save("rows.csv", matching));
document.addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
  if (target === search || ctrlKey || metaKey || altKey) return;
  if (key === "j" || key === "k") move(key === "j" ? 1 : -1);
  else if (VERDICTS[key] && current?.details.open && !current.details.hidden) mark(current, VERDICTS[key]);
});
list.append(...rows.map(entry));
showMarks();
filter();
followLinks(() => { form.reset(); most = rows.length; filter(); });
