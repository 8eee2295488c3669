// Rows are drawn some at a time, and a conversation only once it is opened.
const AT_ONCE = 50, AROUND = 60;
const listed = JSON.parse(document.getElementById("listed").textContent);
const [list, more, search, count, onlyAlarms] = ["rows", "more", "search", "count", "alarms"].map(id => document.getElementById(id));
let matching = listed;

function element(tag, name, ...children) {
  const made = Object.assign(document.createElement(tag), {className: name});
  made.append(...children);
  return made;
}

function said(name, [before, marked, after]) {
  return Object.assign(element("span", name, before, marked && element("mark", "", marked), after), {dir: "auto"});
}

function excerpt(row) {
  const [before, marked, after] = (row.texts.find(text => text.pieces[1]) ?? row.texts.at(-1))?.pieces.map(text => [...text]) ?? [[], [], []];
  const cut = (text, most) => text.slice(0, most).join("") + (text.length > most ? "…" : "");
  return said("excerpt", [(before.length > AROUND ? "…" : "") + before.slice(-AROUND).join(""), cut(marked, 4 * AROUND), cut(after, AROUND)]);
}

function conversation(row) {
  const gap = characters => characters ? element("p", "note", `… ${characters.toLocaleString("en")} characters are only in scan.csv …`) : "";
  const turns = row.texts.map(text => {
    const name = text.role === "text" ? "" : element("b", "role", text.message === null ? text.role : `${text.message} · ${text.role}`);
    return element("p", "", name, said("said", text.pieces));
  });
  return Object.assign(element("div", "conversation", gap(row.left_out[0]), ...turns, gap(row.left_out[1])), {tabIndex: 0});
}

function entry(row) {
  const p = row.p < 1e-6 ? "p < 0.000001" : `p ${row.p?.toPrecision(2)}`;
  const facts = [`score ${row.score.toFixed(1)}`, row.p !== null && p, row.role !== "text" && row.role, ...row.columns.map(pair => pair.join(": "))];
  const head = element("span", "facts", element("b", "", `Row ${row.row}`), row.alarm ? element("span", "alarm", "alarm") : "",
    ...facts.filter(Boolean).map(fact => element("span", "", fact)));
  const details = element("details", "", element("summary", "", head, excerpt(row)));
  details.addEventListener("toggle", () => {
    const box = details.appendChild(conversation(row)), mark = box.querySelector("mark");
    box.scrollTop = mark ? mark.offsetTop - box.clientHeight / 3 : box.scrollHeight;
  }, {once: true});
  return details;
}

function drawMore() {
  list.append(...matching.slice(list.children.length, list.children.length + AT_ONCE).map(entry));
  more.hidden = list.children.length === matching.length;
  count.value = `${list.children.length.toLocaleString("en")} of ${matching.length.toLocaleString("en")}`;
}

function filter() {
  const wanted = search.value.trim().toLowerCase();
  const text = row => row.text ??= [`row ${row.row}`, ...row.columns.map(pair => pair.join(": ")), ...row.texts.map(one => one.pieces.join(""))].join("\n").toLowerCase();
  matching = listed.filter(row => (row.alarm || !onlyAlarms?.checked) && (!wanted || text(row).includes(wanted)));
  list.replaceChildren();
  drawMore();
}

more.addEventListener("click", drawMore);
search.addEventListener("input", filter);
onlyAlarms?.addEventListener("change", filter);
filter();
